//! The register, as the seam describes it.

use std::{future::poll_fn, task::Poll, time::Duration};

use futures_util::{StreamExt, future::join_all};
use lockstead_core::seam::{Durability, Notice, RecordWrite, Version, WriteOutcome};
use tokio::time::timeout;

use super::Cases;
use crate::{named_async, world::World};

pub(super) const CASES: Cases = named_async![
    a_write_applies_only_over_the_version_that_it_expects,
    one_of_many_racing_writers_wins,
    each_of_several_writes_gets_its_own_answer,
    a_watch_hears_of_a_relaxed_write,
    records_are_listed_in_byte_order,
    a_watch_hears_other_processes_on_its_topic,
    watches_do_not_hold_up_a_close,
    a_first_read_that_is_left_or_dropped_at_any_step_holds_up_no_other,
];

fn write(key: &str, expect: Option<Version>, value: &str, notify: &[&str]) -> RecordWrite {
    let notify = notify.iter().map(ToString::to_string).collect();
    RecordWrite {
        key: key.into(),
        expect,
        or_within: None,
        value: value.into(),
        durability: Durability::Durable,
        notify,
    }
}

async fn a_write_applies_only_over_the_version_that_it_expects(world: &World) {
    let backend = world.backend().await;
    let namespace = world.namespace();
    let put = async |expect, value| {
        backend.put_record(&namespace, write("k", expect, value, &[])).await.unwrap()
    };
    let WriteOutcome::Applied(first) = put(None, "one").await else { panic!("the key was free") };
    assert_eq!(put(None, "again").await, WriteOutcome::Conflict);
    assert_eq!(
        backend.delete_record(&namespace, "k", Some(first)).await.unwrap(),
        WriteOutcome::Applied(())
    );
    assert_eq!(put(Some(first), "gone").await, WriteOutcome::Conflict);

    assert_ne!(put(None, "one").await, WriteOutcome::Applied(first));
    assert_eq!(put(Some(first), "stale").await, WriteOutcome::Conflict);
    assert_eq!(
        backend.delete_record(&namespace, "k", Some(first)).await.unwrap(),
        WriteOutcome::Conflict
    );
    assert_eq!(backend.get_record(&namespace, "k").await.unwrap().unwrap().value, "one");
}

async fn one_of_many_racing_writers_wins(world: &World) {
    let backends = join_all((0..4).map(|_| world.backend())).await;
    let namespace = world.namespace();
    let mut expect = None;
    for _ in 0..5 {
        let race = backends
            .iter()
            .cycle()
            .take(12)
            .map(|b| b.put_record(&namespace, write("k", expect, "v", &[])));
        let mut outcomes = join_all(race).await;
        outcomes.retain(|outcome| *outcome != Ok(WriteOutcome::Conflict));
        let [Ok(WriteOutcome::Applied(version))] = outcomes[..] else { panic!("{outcomes:?}") };
        expect = Some(version);
    }
}

async fn each_of_several_writes_gets_its_own_answer(world: &World) {
    let backend = world.backend().await;
    let namespace = world.namespace();
    let keys = ["$a", "b", "c", "d", "e", "f", "g"].map(String::from);
    let first = keys[..5].iter().map(|key| write(key, None, key, &[])).collect();
    let versions = backend.put_each(&namespace, first).await.into_iter().map(|written| {
        let Ok(WriteOutcome::Applied(version)) = written else { panic!("{written:?}") };
        version
    });
    let versions: Vec<_> = versions.collect();
    let within = |key, low: &str, high: &str| RecordWrite {
        or_within: Some(low.into()..high.into()),
        ..write(key, None, "$new", &[])
    };
    let writes = vec![
        write("$a", Some(versions[0]), "$new", &[]),
        write("b", Some(Version(7777)), "$new", &[]),
        within("c", "c", "d"),
        within("d", "a", "d"),
        write("e", None, "$new", &[]),
        within("f", "x", "y"),
        write("g", None, "$new", &[]),
    ];
    let outcomes = backend.put_each(&namespace, writes).await;
    let found = backend.peek_each(&namespace, &keys).await.unwrap();
    let found: Vec<_> = found.into_iter().map(Option::unwrap).collect();
    let values: Vec<_> = found.iter().map(|record| &*record.value).collect();
    assert_eq!(values, ["$new", "b", "$new", "d", "e", "$new", "$new"]);
    for (outcome, record) in outcomes.into_iter().zip(&found) {
        let applied = (record.value == "$new").then_some(WriteOutcome::Applied(record.version));
        assert_eq!(outcome, Ok(applied.unwrap_or(WriteOutcome::Conflict)));
    }

    let stale_and_current = [(keys[0].clone(), versions[0]), (keys[1].clone(), versions[1])];
    let discarded = backend.discard_each(&namespace, &stale_and_current).await;
    assert_eq!(discarded, [Ok(WriteOutcome::Conflict), Ok(WriteOutcome::Applied(()))]);
    let left = backend.peek_each(&namespace, &keys[..2]).await.unwrap();
    assert_eq!(left, [Some(found[0].clone()), None]);
}

async fn a_watch_hears_of_a_relaxed_write(world: &World) {
    let listener = world.backend().await;
    let writer = world.backend().await;
    let namespace = world.namespace();
    let created = writer.put_record(&namespace, write("k", None, "", &[])).await.unwrap();
    let WriteOutcome::Applied(version) = created else { panic!("the key was free") };
    let mut notices = listener.watch(&namespace, "mine");
    assert!(matches!(notices.next().await, Some(Notice::Missed)));
    let relaxed = RecordWrite {
        durability: Durability::Relaxed,
        ..write("k", Some(version), "v", &["mine"])
    };
    assert_ne!(writer.put_record(&namespace, relaxed).await.unwrap(), WriteOutcome::Conflict);
    assert!(matches!(notices.next().await, Some(Notice::Written(record)) if record.value == "v"));
}

async fn records_are_listed_in_byte_order(world: &World) {
    let backend = world.backend().await;
    let namespace = world.namespace();
    for key in ["a/é", "a/b", "a/", "a/B", "a/b\0", "a0", "a/🍺"] {
        assert_ne!(
            backend.put_record(&namespace, write(key, None, "", &[])).await.unwrap(),
            WriteOutcome::Conflict
        );
    }
    let listed = backend.list_records(&namespace, "a/", "a0", 4).await.unwrap();
    assert_eq!(
        listed.iter().map(|record| &record.key).collect::<Vec<_>>(),
        ["a/B", "a/b", "a/b\0", "a/é"]
    );
}

async fn watches_do_not_hold_up_a_close(world: &World) {
    let backend = world.backend().await;
    let mut listeners = Vec::new();
    for topic in ["a", "b", "c"] {
        let mut notices = backend.watch(&world.namespace(), topic);
        assert!(matches!(notices.next().await, Some(Notice::Missed)));
        listeners.push(world.start(notices.count()).await);
    }
    tokio::time::timeout(std::time::Duration::from_secs(60), backend.close()).await.unwrap();
}

async fn a_watch_hears_other_processes_on_its_topic(world: &World) {
    let listener = world.backend().await;
    let writer = world.backend().await;
    let namespace = world.namespace();
    // A watch on a namespace that does not exist yet may report a second miss once it does.
    assert_ne!(
        writer.put_record(&namespace, write("first", None, "", &[])).await.unwrap(),
        WriteOutcome::Conflict
    );
    let mut notices = listener.watch(&namespace, "mine");
    assert!(matches!(notices.next().await, Some(Notice::Missed)));
    for (key, topics) in [("a", &["theirs"][..]), ("b", &[]), ("c", &["theirs", "mine"])] {
        assert_ne!(
            writer.put_record(&namespace, write(key, None, "v", topics)).await.unwrap(),
            WriteOutcome::Conflict
        );
    }
    let Some(Notice::Written(record)) = notices.next().await else { panic!("no notice") };
    assert_eq!(Some(record), listener.get_record(&namespace, "c").await.unwrap());
}

async fn a_first_read_that_is_left_or_dropped_at_any_step_holds_up_no_other(world: &World) {
    let namespace = world.namespace();
    let written = world.backend().await.put_record(&namespace, write("k", None, "v", &[])).await;
    assert_ne!(written.unwrap(), WriteOutcome::Conflict);
    for is_dropped in [false, true] {
        for steps in 1.. {
            let backend = world.backend().await;
            let mut first = backend.get_record(&namespace, "k");
            let mut left = steps;
            let has_ended = poll_fn(|context| {
                left -= 1;
                match first.as_mut().poll(context) {
                    Poll::Pending if left > 0 => Poll::Pending,
                    polled => Poll::Ready(polled.is_ready()),
                }
            });
            if has_ended.await {
                break;
            }
            let _parked = Some(first).filter(|_| !is_dropped);
            let second = timeout(Duration::from_secs(60), backend.get_record(&namespace, "k"));
            assert!(second.await.expect("it waits for the first").unwrap().is_some());
        }
    }
}
