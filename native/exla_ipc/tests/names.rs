//! Names, files and groups within one process, where each hold and rank has a lock of its own.

use std::sync::Arc;

use exla_graph::{ElementType, TensorType};
use exla_ipc::format::{Key, Kind, Layout, Placement};
use exla_ipc::group::{HEADER, Joining, Member};
use exla_ipc::{Absent, Attempt, Error, Hold, Label, Segment, Verify, file, store};

fn label(test: &str) -> Label {
    Label::new(format!("test/{}/{test}", exla_ipc::process_token()).as_bytes()).unwrap()
}

fn layout() -> Layout {
    Layout::new(Kind::Container, [TensorType::scalar(ElementType::U8)], Vec::new())
}

fn publish(label: &Label, persistent: bool) -> Arc<Hold> {
    store::publish(&Segment::create(layout(), 0o400).unwrap(), label, persistent).unwrap().1
}

fn newest(label: &Label) -> Option<u64> {
    store::current(label).unwrap().map(|current| current.version)
}

#[test]
fn the_newest_version_stays_while_an_earlier_one_is_held() {
    let name = label("versions");
    assert!(matches!(store::open(&name), Err(Error::Missing(Absent::NeverPublished(_)))));
    let first = publish(&name, false);
    drop([publish(&name, false), publish(&name, false)]);
    let opened = store::open(&name).unwrap();
    drop(first);
    assert_eq!((opened.version, newest(&name)), (Some(3), Some(3)));
    drop(opened);
    assert!(matches!(store::open(&name), Err(Error::Missing(Absent::Ended { version: 3, .. }))));
}

#[test]
fn the_newest_version_stays_while_the_name_is_followed_or_persists() {
    let name = label("followed");
    let follower = store::follow(&name).unwrap();
    drop(publish(&name, false));
    assert_eq!(newest(&name), Some(1));
    drop(follower);
    assert_eq!(newest(&name), None);

    drop(publish(&name, true));
    drop(publish(&name, false));
    assert_eq!(newest(&name), Some(3));
    assert!(store::unpublish(&name).unwrap());
    drop(publish(&name, false));
    assert_eq!(newest(&name), None);
}

#[test]
fn a_version_on_a_gpu_ends_with_its_holders_and_does_not_uncover_an_earlier_one() {
    let name = label("gpu");
    let _first = publish(&name, false);
    let gpu = Some(Placement { uuid: [7; 16], size: 1, key: Key::Descriptor([1; 24]) });
    let segment = Segment::create(Layout { gpu, ..layout() }, 0o400).unwrap();
    let second = store::publish(&segment, &name, false).unwrap();
    assert_eq!(newest(&name), Some(2));
    drop(second);
    assert!(matches!(store::open(&name), Err(Error::Missing(Absent::Ended { version: 2, .. }))));
}

#[test]
fn one_has_the_claim_at_a_time_and_the_others_learn_who() {
    let name = label("claim");
    let Attempt::Won(claim) = store::claim(&name).unwrap() else { panic!("nobody has it") };
    assert!(matches!(store::claim(&name), Ok(Attempt::Lost(Some(id))) if id == std::process::id()));
    drop(claim);
    assert!(matches!(store::claim(&name), Ok(Attempt::Won(_))));
}

#[test]
fn a_file_appears_only_when_it_is_finished() {
    let path = std::env::temp_dir().join(format!("exla_test_{}", exla_ipc::process_token()));
    let mut writer = file::Writer::create(&path, layout(), None).unwrap();
    writer.write(&[7]).unwrap();
    assert!(!path.exists());
    writer.finish().unwrap();
    let opened = file::open(&path, Verify::Always).unwrap();
    assert!(file::unpublish(&path).unwrap());
    // SAFETY: the file has a byte of data, and stays mapped.
    assert_eq!((opened.version, unsafe { *opened.segment.mapping.as_ptr() }), (Some(1), 7));
}

#[test]
fn a_claim_on_a_file_removes_its_own_lock_file_but_not_one_of_the_users() {
    let path = std::env::temp_dir().join(format!("exla_claim_{}", exla_ipc::process_token()));
    let lock = path.with_added_extension("lock");
    let claim_and_release = || assert!(matches!(file::claim(&path), Ok(Attempt::Won(_))));
    claim_and_release();
    assert!(!lock.exists());

    std::fs::write(&lock, "pinned versions").unwrap();
    claim_and_release();
    assert_eq!(std::fs::read_to_string(&lock).unwrap(), "pinned versions");
    std::fs::remove_file(lock).unwrap();
}

fn join(label: &Label, rank: usize) -> Member {
    let Joining::Joined(member) = Member::join(label, rank, 3).unwrap() else { panic!("taken") };
    member
}

fn send(member: &mut Member, byte: u8) {
    assert!(member.is_ready());
    member.buffers().outgoing()[HEADER] = byte;
    member.arrive();
}

fn received(member: &mut Member) -> [u8; 3] {
    assert!(member.is_ready());
    let buffers = member.buffers();
    [0, 1, 2].map(|rank| buffers.incoming(rank, HEADER..HEADER + 1)[0])
}

#[test]
fn what_a_rank_leaves_in_another_box_is_there_when_its_owner_next_writes_it() {
    let name = label("left");
    let mut members = [0, 1, 2].map(|rank| join(&name, rank));
    members.iter_mut().for_each(|member| send(member, 0));
    for member in &mut members {
        assert!(member.is_ready());
        let (own, mark) = (HEADER + member.rank, member.rank as u8 + 1);
        member.buffers().incoming_mut(own..own + 1).into_iter().for_each(|part| part[0] = mark);
        member.arrive();
    }
    let found = members.each_mut().map(|member| {
        assert!(member.is_ready());
        member.buffers().outgoing()[HEADER..][..3].to_vec()
    });
    assert_eq!(found, [[0, 2, 3], [1, 0, 3], [1, 2, 0]]);
}

#[test]
fn a_slow_rank_finishes_the_step_that_a_dead_one_had_arrived_at() {
    let name = label("slow");
    let [mut fast, mut slow, mut dying] = [0, 1, 2].map(|rank| join(&name, rank));
    assert!(matches!(Member::join(&name, 2, 3), Ok(Joining::RankTaken)));
    send(&mut fast, 1);
    send(&mut slow, 2);
    send(&mut dying, 3);
    drop(dying);

    // The fast rank fails at the next step, and with a replacement is ready to begin again.
    assert_eq!(received(&mut fast), [1, 2, 3]);
    send(&mut fast, 4);
    assert_eq!(fast.lost(), Some(2));
    fast.give_up();
    let mut replacement = join(&name, 2);
    assert!(!fast.is_ready() && !replacement.is_ready());
    assert_eq!((fast.awaited(), fast.lost()), (vec![1], None));

    assert_eq!(received(&mut slow), [1, 2, 3]);
    send(&mut slow, 5);
    assert_eq!(slow.lost(), Some(2));
    slow.give_up();

    send(&mut replacement, 8);
    // What the others counted in the last epoch is no arrival in this one.
    assert_eq!((replacement.awaited(), replacement.lost()), (vec![0, 1], None));
    send(&mut fast, 6);
    send(&mut slow, 7);
    assert_eq!([&mut fast, &mut slow, &mut replacement].map(received), [[6, 7, 8]; 3]);
}

#[test]
fn a_rank_that_is_replaced_before_the_first_step_fails_nobody() {
    let name = label("early");
    let mut members = vec![join(&name, 0), join(&name, 1)];
    drop(join(&name, 2));
    members.push(join(&name, 2));
    // Each has to see the replacement's epoch before any can begin it.
    members.iter_mut().for_each(|member| _ = member.is_ready());
    members.iter_mut().for_each(|member| send(member, 9));
    assert_eq!(received(&mut members[0]), [9; 3]);
}
