//! Tries the plugin named on the command line. See `exla_pjrt::probe`.

use exla_pjrt::probe;

fn main() {
    let Some(plugin) = std::env::args_os().nth(1) else {
        eprintln!("usage: exla_probe PLUGIN");
        std::process::exit(2);
    };
    if let Err(error) = probe::exercise(plugin.as_ref()) {
        eprintln!("{error}");
    }
    println!("{}", probe::SURVIVED);
}
