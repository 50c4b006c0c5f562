//! Archives in a folder, with a clock that the test moves.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::TryStreamExt;
use lockstead::{
    Clock,
    ErrorKind::{Conflict, Incompatible, Invalid, LockLost, NotFound},
    OnExistingData::{Refuse, Replace},
    Result, Store, json,
    replica::{Archive, Archiver, Follower, LocalTransport, Moment, commits},
};
use lockstead_testkit::{
    clock::{TestClock, Timeline, WALL_AT_START},
    conformance::{assert_fails, export},
    named_async,
};

use super::{Cases, entries, has, items, open, put, standing};

pub const CASES: Cases = named_async![
    commit_times_never_go_backwards,
    every_moment_within_keep_is_restored_and_older_ones_go,
    an_idle_archiver_changes_nothing_and_is_missed_once_it_stops,
    after_restores_the_archive_goes_on_and_keeps_each_history,
    only_one_store_writes_to_an_archive,
    a_promoted_replica_carries_the_archive_on,
    every_damaged_object_is_named_or_not_needed,
    an_archiver_goes_on_past_damage_at_the_end,
    lost_objects_are_noticed_and_made_up_for,
    a_restore_to_a_time_that_the_archive_has_not_reached_loses_nothing,
    the_journal_waits_for_the_archive_and_a_gap_is_never_passed_over,
    a_restore_drops_grants_and_tokens_rise,
    a_standby_follows_an_archive,
    a_backup_is_rolled_forward,
    released_commits_have_no_time_and_a_restore_says_so,
];

const HOUR: Duration = Duration::from_secs(3600);

/// A primary, its archive, and what the primary held at each moment that the test noted.
struct Site {
    folder: PathBuf,
    timeline: Timeline,
    clock: Arc<TestClock>,
    store: Store,
    archive: Archive,
    states: Vec<State>,
}

#[derive(Clone)]
struct State {
    position: u64,
    time: SystemTime,
    documents: Vec<String>,
}

impl Site {
    async fn new(folder: &Path) -> Self {
        let timeline = Timeline::default();
        let clock = Arc::new(TestClock::new(timeline.clone(), Duration::ZERO));
        let path = folder.join("primary");
        let store =
            Store::builder().clock(clock.clone()).open(path.to_str().unwrap()).await.unwrap();
        let archive = Archive::open(folder.join("archive").to_str().unwrap()).await.unwrap();
        Self { folder: folder.to_owned(), timeline, clock, store, archive, states: Vec::new() }
    }

    async fn open(&self, name: &str) -> Store {
        let builder = Store::builder().clock(self.clock.clone());
        builder.open(self.folder.join(name).to_str().unwrap()).await.unwrap()
    }

    /// Writes a document, notes the state, and lets an hour pass.
    async fn write(&mut self, key: &str) -> State {
        put(&self.store, key).await;
        let position = standing(&self.store).await.position;
        let time = SystemTime::UNIX_EPOCH + self.clock.wall();
        let state = State { position, time, documents: export(&items(&self.store)).await };
        self.states.push(state.clone());
        self.skip_an_hour();
        state
    }

    /// Moves only the wall clock. The store's own upkeep runs by the other, and would commit.
    fn skip_an_hour(&self) {
        let skew = self.clock.wall() - WALL_AT_START - self.timeline.now() + HOUR;
        self.clock.wall.set_skew(skew.as_secs().cast_signed());
    }

    fn archiver(&self) -> Archiver {
        Archiver::new(&self.store, &self.archive).unwrap()
    }

    async fn write_and_archive(&mut self, keys: impl IntoIterator<Item: ToString>) {
        for key in keys {
            self.write(&key.to_string()).await;
            self.archiver().catch_up().await.unwrap();
        }
    }

    async fn restored(&self, until: Option<Moment>) -> Result<(u64, Vec<String>)> {
        let store = Store::open("memory:").await.unwrap();
        let restored = store.restore_archive(&self.archive, until, Refuse).await;
        if restored.is_err() {
            assert_eq!(standing(&store).await.position, 0);
        }
        Ok((restored?.stopped_at, export(&items(&store)).await))
    }

    async fn assert_restores(&self, until: Option<Moment>, state: &State) {
        let expected = Ok((state.position, state.documents.clone()));
        assert_eq!(self.restored(until).await, expected, "until {until:?}");
    }

    async fn assert_restores_by_time(&self, states: &[State]) {
        for state in states {
            self.assert_restores(Some(Moment::Time(state.time)), state).await;
        }
    }

    /// Each object's name and bytes.
    fn objects(&self) -> BTreeMap<String, Vec<u8>> {
        let root = self.folder.join("archive");
        let files = ["", "log", "snapshots"]
            .into_iter()
            .flat_map(|folder| fs::read_dir(root.join(folder)).unwrap());
        let paths = files.map(|file| file.unwrap().path()).filter(|path| path.is_file());
        let name = |path: &Path| path.strip_prefix(&root).unwrap().to_str().unwrap().to_owned();
        paths.map(|path| (name(&path), fs::read(&path).unwrap())).collect()
    }

    fn object(&self, name: &str) -> PathBuf {
        self.folder.join("archive").join(name)
    }
}

async fn commit_times_never_go_backwards(folder: &Path) {
    let mut site = Site::new(folder).await;
    let first = site.write("first").await;
    site.clock.wall.set_skew(-9000);
    put(&site.store, "while the clock is behind").await;
    put(&site.open("primary").await, "from another process").await;
    site.clock.wall.set_skew(9000);
    let last = site.write("last").await;
    let mut times: Vec<_> =
        entries(&site.store).await.iter().map(|entry| entry.time().unwrap()).collect();
    assert_eq!(times.pop(), Some(last.time));
    assert!(times.iter().all(|time| *time == first.time), "{times:?}");

    let source = LocalTransport::new(&site.store).unwrap();
    for (since, expected) in
        [(first.time, last.position), (first.time + HOUR, 1), (last.time + HOUR, 0)]
    {
        let listed: Vec<_> =
            commits(&source, Some(Moment::Time(since))).await.unwrap().try_collect().await.unwrap();
        assert_eq!(listed.len() as u64, expected);
    }
}

async fn every_moment_within_keep_is_restored_and_older_ones_go(folder: &Path) {
    let mut site = Site::new(folder).await;
    site.write("first").await;
    site.archiver().keep(10 * HOUR).catch_up().await.unwrap();
    site.write_and_archive(0..20).await;
    let objects = site.objects().len();
    site.write_and_archive(20..40).await;
    assert!(site.objects().len() <= objects + 2, "{:?}", site.objects().keys());

    let recent = &site.states[site.states.len() - 10..];
    site.assert_restores_by_time(recent).await;
    for state in recent {
        site.assert_restores(Some(Moment::Position(state.position)), state).await;
        site.assert_restores(Some(Moment::Time(state.time + HOUR / 2)), state).await;
    }
    site.assert_restores(None, &recent[9]).await;
    let old = &site.states[15];
    for until in [Moment::Time(old.time), Moment::Position(old.position), Moment::Position(9999)] {
        assert_fails(site.restored(Some(until)).await, NotFound, "timeline 1 goes from position");
    }
    let listed: Vec<_> = site
        .archive
        .commits(Some(Moment::Time(recent[7].time)))
        .await
        .unwrap()
        .try_collect()
        .await
        .unwrap();
    assert!(
        listed
            .iter()
            .map(|commit| commit.entry.position())
            .eq(recent[7..].iter().map(|state| state.position))
    );
    assert_eq!(fs::metadata(site.object("log")).unwrap().permissions().mode() & 0o077, 0);
}

async fn an_idle_archiver_changes_nothing_and_is_missed_once_it_stops(folder: &Path) {
    let mut site = Site::new(folder).await;
    site.write("first").await;
    // The first write took a turn, whose lock's record is left to a sweep. A new process has none to make.
    site.store.shutdown().await.unwrap();
    site.store = site.open("primary").await;
    site.write_and_archive(["after the restart"]).await;
    let journal = site.store.journal().unwrap();
    let report = async || journal.downstreams().await.unwrap().remove(0);
    let archiver = site.archiver();
    let pass_until = async |is_done: &dyn Fn(lockstead::replica::Downstream) -> bool| {
        while !is_done(report().await) {
            site.timeline.advance(Duration::from_millis(100));
            tokio::task::yield_now().await;
        }
    };
    let is_caught_up = |own: lockstead::replica::Downstream| {
        own.progress.is_continuous && own.lag == 0 && own.complaint().is_none()
    };
    let busy = async {
        put(&site.store, "second").await;
        pass_until(&is_caught_up).await;
    };
    tokio::select! {
        ending = archiver.run(std::future::pending()) => panic!("{ending:?}"),
        () = busy => {}
    }

    // A new one audits the archive at its start, and so has no audit left to make.
    let archiver = site.archiver();
    archiver.catch_up().await.unwrap();
    let watch = async {
        pass_until(&is_caught_up).await;
        // Without its folder any write would fail, and any look would find the archive empty.
        fs::rename(site.folder.join("archive"), site.folder.join("away")).unwrap();
        for _ in 0..20 {
            site.timeline.advance(HOUR);
            pass_until(&|own| own.silence < Duration::from_secs(3)).await;
            assert_eq!(report().await.complaint(), None);
        }
        fs::rename(site.folder.join("away"), site.folder.join("archive")).unwrap();
    };
    // As in a crash, the archiver gets no last word.
    tokio::select! {
        ending = archiver.run(std::future::pending()) => panic!("{ending:?}"),
        () = watch => {}
    }
    put(&site.store, "third").await;
    site.timeline.advance(Duration::from_secs(30));
    let stopped = report().await;
    assert_eq!((stopped.lag, stopped.delay.as_secs()), (1, 30));
    assert_eq!(stopped.complaint().unwrap(), "its archiver has stopped reporting");
    assert!(journal.forget(site.archive.name()).await.unwrap());
    assert_eq!(journal.downstreams().await.unwrap(), []);
}

async fn after_restores_the_archive_goes_on_and_keeps_each_history(folder: &Path) {
    let mut site = Site::new(folder).await;
    site.write_and_archive(["a", "b", "c", "d", "e"]).await;
    let first_history = site.states.clone();
    for (back_to, keys) in [(1, ["f", "g"]), (3, ["h", "i"])] {
        let until = Moment::Time(first_history[back_to].time);
        site.store.restore_archive(&site.archive, Some(until), Replace).await.unwrap();
        // Before the archiver has heard of the restore.
        site.write(keys[0]).await;
        site.write_and_archive([keys[1]]).await;
    }
    site.assert_restores_by_time(&site.states).await;
    let last = site.states.last().unwrap();
    site.assert_restores(None, last).await;
    assert_eq!(last.documents.len(), 6);
    for state in first_history[..4].iter().chain([last]) {
        site.assert_restores(Some(Moment::Position(state.position)), state).await;
    }
    for (timeline, state) in [(1, &first_history[4]), (2, &site.states[6])] {
        site.assert_restores(
            Some(Moment::InTimeline { timeline, position: state.position }),
            state,
        )
        .await;
    }
}

async fn only_one_store_writes_to_an_archive(folder: &Path) {
    let mut site = Site::new(folder).await;
    site.write_and_archive(["first"]).await;
    site.store.shutdown().await.unwrap();
    fs::copy(folder.join("primary"), folder.join("twin")).unwrap();
    site.store = site.open("primary").await;
    let [twin, unrelated, restored, empty] = [
        site.open("twin").await,
        site.open("unrelated").await,
        site.open("restored").await,
        site.open("empty").await,
    ];
    let archiver = |store| Archiver::new(store, &site.archive).unwrap();

    // Both have looked at the archive, so only the conditional write stands between them.
    let rivals = [archiver(&site.store), archiver(&twin)];
    for (rival, store, key) in [(&rivals[0], &site.store, "ours"), (&rivals[1], &twin, "theirs")] {
        rival.check().await.unwrap();
        put(store, key).await;
    }
    rivals[0].catch_up().await.unwrap();
    let objects = site.objects();
    put(&unrelated, "other").await;
    assert_fails(rivals[1].catch_up().await, Conflict, "another copy of this store");
    assert_fails(archiver(&unrelated).catch_up().await, Conflict, "unrelated store");
    assert_fails(archiver(&empty).catch_up().await, Conflict, "restore the store from it first");
    assert_eq!(site.objects(), objects);

    restored.restore_archive(&site.archive, None, Refuse).await.unwrap();
    archiver(&restored).catch_up().await.unwrap();
    put(&site.store, "late").await;
    assert_fails(rivals[0].catch_up().await, Conflict, "has taken the archive over");
    let report = site.store.journal().unwrap().downstreams().await.unwrap().remove(0);
    assert!(report.complaint().unwrap().contains("has taken the archive over"));
    assert_eq!(site.restored(None).await.unwrap().1, export(&items(&restored)).await);
}

async fn a_promoted_replica_carries_the_archive_on(folder: &Path) {
    let mut site = Site::new(folder).await;
    site.write_and_archive(["a"]).await;
    let standby = site.open("standby").await;
    Follower::new(&standby, LocalTransport::new(&site.store).unwrap())
        .unwrap()
        .catch_up()
        .await
        .unwrap();
    site.write_and_archive(["lost in the failover"]).await;
    let objects = site.objects();
    Archiver::new(&standby, &site.archive).unwrap().catch_up().await.unwrap();
    assert_eq!(site.objects(), objects);

    standby.force_promotion().await.unwrap();
    site.store = standby;
    site.write_and_archive(["b"]).await;
    site.assert_restores_by_time(&site.states).await;
    assert_eq!(site.restored(None).await.unwrap().1.len(), 2);
}

async fn every_damaged_object_is_named_or_not_needed(folder: &Path) {
    let mut site = Site::new(folder).await;
    site.write_and_archive(0..2).await;
    site.archiver().snapshot().await.unwrap();
    site.write_and_archive(2..4).await;
    let objects = site.objects();
    let mut named = Vec::new();
    for (name, bytes) in &objects {
        let mut altered = bytes.clone();
        altered[bytes.len() / 2] ^= 1;
        let other = objects.values().find(|other| *other != bytes).unwrap().clone();
        for damaged in [None, Some(bytes[..bytes.len() - 1].to_vec()), Some(altered), Some(other)] {
            match damaged {
                None => fs::remove_file(site.object(name)).unwrap(),
                Some(damaged) => fs::write(site.object(name), damaged).unwrap(),
            }
            let moments =
                site.states.iter().map(|state| (Some(Moment::Position(state.position)), state));
            for (until, state) in moments.chain([(None, &site.states[3])]) {
                match site.restored(until).await {
                    Ok(restored) => {
                        assert_eq!(restored, (state.position, state.documents.clone()), "{name}")
                    }
                    failed => {
                        assert_fails(failed, Incompatible, name);
                        named.push(name);
                    }
                }
            }
            assert!(!site.archive.is_empty().await.unwrap());
            fs::write(site.object(name), bytes).unwrap();
        }
    }
    let last_record = objects.keys().rfind(|name| name.starts_with("log")).unwrap();
    assert!(named.contains(&last_record) && named.iter().any(|name| name.starts_with("snapshots")));
}

async fn an_archiver_goes_on_past_damage_at_the_end(folder: &Path) {
    let mut site = Site::new(folder).await;
    site.write_and_archive(0..3).await;
    let last_record = site.objects().into_keys().rfind(|name| name.starts_with("log")).unwrap();
    fs::write(site.object(&last_record), "").unwrap();
    site.write_and_archive([3]).await;
    site.assert_restores_by_time(&site.states).await;

    // The same archiver, whose archive is deleted under it.
    let archiver = site.archiver();
    archiver.catch_up().await.unwrap();
    fs::remove_dir_all(site.folder.join("archive")).unwrap();
    site.timeline.advance(Duration::from_secs(10));
    site.write("4").await;
    archiver.catch_up().await.unwrap();
    site.assert_restores_by_time(&site.states).await;
}

async fn lost_objects_are_noticed_and_made_up_for(folder: &Path) {
    let mut site = Site::new(folder).await;
    for folder in ["snapshots/", "log/"] {
        site.write_and_archive(0..3).await;
        // Not the last record, whose loss shows by itself.
        let names: Vec<_> =
            site.objects().into_keys().filter(|name| name.starts_with(folder)).collect();
        fs::remove_file(site.object(&names[names.len().saturating_sub(2)])).unwrap();
        assert_fails(site.restored(None).await, Incompatible, "is missing");
        site.archiver().catch_up().await.unwrap();
        site.assert_restores(None, site.states.last().unwrap()).await;
    }
    fs::remove_dir_all(site.object("log")).unwrap();
    fs::remove_file(site.object("latest.lksa")).unwrap();
    assert_fails(site.archive.is_empty().await, Incompatible, "its log is missing");
}

async fn a_restore_to_a_time_that_the_archive_has_not_reached_loses_nothing(folder: &Path) {
    let mut site = Site::new(folder).await;
    site.write_and_archive(["archived"]).await;
    let until = Some(Moment::Time(site.write("not yet archived").await.time));
    site.write("the mistake").await;
    assert_fails(
        site.store.restore_archive(&site.archive, until, Replace).await,
        Conflict,
        "archive the store first",
    );
    site.archiver().catch_up().await.unwrap();
    site.store.restore_archive(&site.archive, until, Replace).await.unwrap();
    assert_eq!(export(&items(&site.store)).await, site.states[1].documents);
}

async fn the_journal_waits_for_the_archive_and_a_gap_is_never_passed_over(folder: &Path) {
    let mut site = Site::new(folder).await;
    site.store.journal().unwrap().retain(1000).await.unwrap();
    site.write_and_archive(["first"]).await;
    for key in 0..30 {
        site.write(&key.to_string()).await;
    }
    site.archiver().catch_up().await.unwrap();
    site.assert_restores_by_time(&site.states).await;

    let in_gap = site.write("in the gap").await;
    for _ in 0..200 {
        put(&site.store, "filler").await;
    }
    site.write_and_archive(["after"]).await;
    assert_fails(
        site.restored(Some(Moment::Time(in_gap.time))).await,
        NotFound,
        "may lack commits",
    );
    assert_fails(
        site.restored(Some(Moment::Position(in_gap.position))).await,
        NotFound,
        "cannot restore",
    );
    site.assert_restores_by_time(&[site.states[30].clone(), site.states[32].clone()]).await;
}

async fn a_restore_drops_grants_and_tokens_rise(folder: &Path) {
    let store = open(folder, "primary").await;
    let archive = Archive::open(folder.join("archive").to_str().unwrap()).await.unwrap();
    let lock = store.service("shop").unwrap().lock("stock");
    put(&store, "first").await;
    let held = lock.acquire().await.unwrap();
    let fence = held.fence().clone();
    items(&store).fenced(&held).upsert("second", json!({})).await.unwrap();
    let while_held = standing(&store).await.position;
    held.release().await.unwrap();
    let later = lock.acquire().await.unwrap();
    Archiver::new(&store, &archive).unwrap().catch_up().await.unwrap();

    let restored = open(folder, "restored").await;
    restored.restore_archive(&archive, Some(Moment::Position(while_held)), Refuse).await.unwrap();
    let shop = restored.service("shop").unwrap();
    assert!(has(&restored, "second").await && shop.locks().await.unwrap().is_empty());
    assert_fails(items(&restored).fenced(&fence).upsert("late", json!({})).await, LockLost, "");
    assert!(shop.lock("stock").acquire().await.unwrap().token() > later.token());
    assert_fails(restored.restore_archive(&archive, None, Refuse).await, Conflict, "holds data");
}

async fn a_standby_follows_an_archive(folder: &Path) {
    let mut site = Site::new(folder).await;
    site.write_and_archive(["a", "b"]).await;
    let standby = site.open("standby").await;
    let follower = Follower::new(&standby, site.archive.clone()).unwrap();
    for keys in [&[][..], &["c"], &["d", "e", "f"]] {
        site.write_and_archive(keys).await;
        assert_eq!(follower.catch_up().await.unwrap().hash, standing(&site.store).await.hash);
    }
    assert_eq!(follower.verify().await.unwrap().differences, []);

    let until = Some(Moment::Position(site.states[1].position));
    site.store.restore_archive(&site.archive, until, Replace).await.unwrap();
    site.write_and_archive(["g"]).await;
    assert_fails(follower.catch_up().await, Conflict, "has forked");
    Follower::new(&standby, site.archive.clone()).unwrap().rejoin().catch_up().await.unwrap();
    assert_eq!(export(&items(&standby)).await, site.states.last().unwrap().documents);
    assert_fails(follower.promote().await, Invalid, "follows an archive");
}

async fn a_backup_is_rolled_forward(folder: &Path) {
    let mut site = Site::new(folder).await;
    let backup = folder.join("backup");
    site.write("a").await;
    site.write("b").await;
    site.store.backup(&backup).await.unwrap();
    site.write_and_archive(["c", "d", "e"]).await;
    let own = LocalTransport::new(&site.store).unwrap();
    let copy = site.open("copy").await;
    for state in &site.states[1..] {
        for until in [Moment::Position(state.position), Moment::Time(state.time + HOUR / 2)] {
            for journal in [&own as _, &site.archive as _] {
                let restored = copy
                    .restore_backup(&backup, Some(journal), Some(until), Replace)
                    .await
                    .unwrap();
                assert_eq!(
                    (restored.stopped_at, restored.time),
                    (state.position, Some(state.time))
                );
                assert_eq!(export(&items(&copy)).await, state.documents);
            }
        }
    }

    let untouched = standing(&copy).await;
    let empty = LocalTransport::new(&site.open("empty").await).unwrap();
    let last = Moment::Time(site.states[4].time);
    for (journal, until, kind, words) in [
        (&own, Moment::Time(site.states[0].time), Invalid, "use an earlier backup"),
        (&own, Moment::Position(999), NotFound, "there is no position 999"),
        (&empty, last, Conflict, "the journal is empty"),
    ] {
        assert_fails(
            copy.restore_backup(&backup, Some(journal), Some(until), Replace).await,
            kind,
            words,
        );
    }
    assert_eq!(standing(&copy).await, untouched);

    let until = Some(Moment::Time(site.states[2].time));
    site.store.restore_backup(&backup, Some(&own), until, Replace).await.unwrap();
    assert_eq!(export(&items(&site.store)).await, site.states[2].documents);
}

async fn released_commits_have_no_time_and_a_restore_says_so(folder: &Path) {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/format-1");
    fs::copy(fixtures.join("store.db"), folder.join("primary")).unwrap();
    fs::copy(fixtures.join("backup.db"), folder.join("backup")).unwrap();
    let mut site = Site::new(folder).await;
    let released = standing(&site.store).await.position;
    assert!(entries(&site.store).await.iter().all(|entry| entry.time().is_none()));
    site.write_and_archive(["new"]).await;

    let before = Some(Moment::Time(site.states[0].time - HOUR));
    assert_fails(site.restored(before).await, NotFound, "has no time");
    let own = LocalTransport::new(&site.store).unwrap();
    let copy = site.open("copy").await;
    assert_fails(
        copy.restore_backup(folder.join("backup"), Some(&own), before, Refuse).await,
        NotFound,
        "has no time",
    );
    assert_eq!(site.restored(Some(Moment::Position(released))).await.unwrap().0, released);
    site.assert_restores_by_time(&site.states).await;
}
