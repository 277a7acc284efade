//! Executables as bytes.

mod format;

use std::sync::Arc;

use exla_graph::TensorType;
use prost::Message;
use sha2::{Digest, Sha256};

use self::format::{Body, Parameter};
use crate::client::Client;
use crate::error::{Error, Result};
use crate::program::{Program, Shortcuts, Source};

pub struct Dump {
    pub source: Source,
    identity: String,
    code: Vec<u8>,
}

fn body(source: &Source, identity: &str, code: Vec<u8>) -> Vec<u8> {
    let describe = |ty: &TensorType| Parameter {
        element: ty.element().name().into(),
        dims: ty.dims().iter().map(|&dim| dim as u64).collect(),
        aliased_result: None,
    };
    let mut parameters: Vec<_> = source.parameters.iter().map(describe).collect();
    source.aliases.iter().for_each(|&(parameter, result)| {
        parameters[parameter].aliased_result = Some(result as u64)
    });
    let (stablehlo, partitions) = (source.text.clone(), source.partitions as u64);
    Body {
        stablehlo,
        parameters,
        partitions,
        ordered: source.ordered,
        short: source.short,
        foreign: source.foreign,
        identity: identity.into(),
        code,
    }
    .encode_to_vec()
}

/// A digest of everything that decides what `source` compiles to on `client`.
pub fn key(source: &Source, client: &Client) -> Result<String> {
    Ok(format!("{:x}", Sha256::digest(body(source, client.identity()?, Vec::new()))))
}

pub fn encode(program: &Program) -> Result<Vec<u8>> {
    // Without code, the dump is compiled again when it is loaded.
    let code = program.code().unwrap_or_default();
    let body = body(&program.source, program.client.identity()?, code);
    Ok(format::seal(&body))
}

impl Dump {
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (body, parameters) = format::open(bytes).map_err(Error::InvalidDump)?;
        let aliases = body
            .parameters
            .iter()
            .enumerate()
            .filter_map(|(index, each)| Some((index, each.aliased_result? as usize)));
        let source = Source {
            parameters,
            aliases: aliases.collect(),
            text: body.stablehlo,
            on_host: Shortcuts::default(),
            partitions: body.partitions.max(1) as usize,
            ordered: body.ordered,
            short: body.short,
            foreign: body.foreign,
        };
        Ok(Self { source, identity: body.identity, code: body.code })
    }

    /// Loads the compiled code, if it was made for this plugin and hardware.
    pub fn load_code(&self, client: &'static Client, source: &Arc<Source>) -> Option<Program> {
        let usable = client.identity().is_ok_and(|identity| identity == self.identity)
            && !self.code.is_empty()
            && source.partitions <= client.usage.len();
        // SAFETY: the checksum shows that the code is intact, and the identity that it suits.
        usable.then(|| unsafe { Program::load(client, source.clone(), &self.code) }.ok())?
    }
}
