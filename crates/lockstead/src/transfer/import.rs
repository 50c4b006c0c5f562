//! Loading a file: a thread parses while the store writes, a batch at a time and in order, so that
//! after a failure a known prefix of the file is stored.

use std::{fmt, io::Read};

use lockstead_core::{
    Body, Error, ErrorKind, FieldPath, KEY_FIELD, Key, Result, Split,
    seam::{Expect, Loaded, OnExisting},
};
use tokio::sync::mpsc;

use super::format::{FilePosition, ImportFile};
use crate::{documents::Collection, storage::CollectionSpec};

const BATCH_DOCUMENTS: usize = 10_000;
const BATCH_BYTES: usize = 6 << 20;

/// What to do with a document whose key is taken by a different one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnConflict {
    /// Stop there.
    #[default]
    Fail,
    /// Keep the stored one.
    Skip,
    /// Overwrite the stored one.
    Replace,
}

/// How to import.
#[derive(Clone, Debug, Default)]
pub struct ImportOptions {
    /// The field that holds each document's key, and stays in it. Without this the key is `_id`,
    /// or else is made from the document's content and its place in the file.
    pub key: Option<FieldPath>,
    /// What to do about a key that is taken.
    pub on_conflict: OnConflict,
}

/// What an import has done. These are always the first documents of the file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Imported {
    /// Documents written.
    pub stored: u64,
    /// Documents that were already there, exactly as in the file.
    pub unchanged: u64,
    /// Documents left out because a different one has their key.
    pub skipped: u64,
}

impl Imported {
    /// How many documents of the file are dealt with.
    pub fn total(&self) -> u64 {
        self.stored + self.unchanged + self.skipped
    }
}

/// An import that stopped. Importing the same file again, once mended, finishes it.
#[derive(Clone, Debug)]
pub struct ImportFailure {
    /// What was done before it stopped.
    pub imported: Imported,
    /// How many documents after those may or may not be stored, because the store did not answer.
    pub in_doubt: u64,
    /// Why it stopped.
    pub error: Error,
}

impl fmt::Display for ImportFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.error)?;
        match (self.imported.total(), self.in_doubt) {
            (0, 0) => return f.write_str("Nothing was stored."),
            (1, 0) => f.write_str("The first document is in the store, and none after it.")?,
            (done, 0) => {
                write!(f, "The first {done} documents are in the store, and none after them.")?
            }
            (done, doubt) => write!(
                f,
                "The first {done} documents are in the store, the next {doubt} may be, and none after them."
            )?,
        }
        f.write_str(" Run the import again to finish it; it makes no duplicates.")
    }
}

impl std::error::Error for ImportFailure {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.error)
    }
}

impl From<ImportFailure> for Error {
    fn from(failure: ImportFailure) -> Self {
        let error = Self::new(failure.error.kind(), failure.to_string());
        failure.error.remedy().into_iter().fold(error, Self::with_remedy).with_source(failure.error)
    }
}

struct Parsed {
    place: FilePosition,
    key: Key,
    body: Body,
}

#[derive(Clone, Copy, PartialEq)]
enum Disposition {
    Store,
    Unchanged,
    Skip,
}

impl Collection {
    /// Imports a JSON array, JSON lines or a `mongodump`'s BSON, plain or in gzip, and calls `progress`
    /// after each batch. `input` is read on a thread of its own.
    pub async fn import(
        &self,
        input: impl Read + Send + 'static,
        options: ImportOptions,
        mut progress: impl FnMut(Imported) + Send,
    ) -> Result<Imported, ImportFailure> {
        let mut run = Importer {
            collection: self,
            on_conflict: options.on_conflict,
            imported: Imported::default(),
            in_doubt: 0,
        };
        let _dependent = self.storage.dependent();
        let result = async {
            if !self.fences.is_empty() {
                return Err(Error::invalid("an import cannot be fenced; write batches instead"));
            }
            let (sender, mut batches) = mpsc::channel(1);
            let spec = self.spec().clone();
            // Not one of the runtime's threads, which it would wait for if the input never ends.
            std::thread::Builder::new()
                .name("lockstead-import".into())
                .spawn(move || parse(input, &spec, options.key.as_ref(), &sender))
                .map_err(|e| {
                    Error::unavailable(format!("cannot start the import's reader: {e}"))
                })?;
            let broke = || Error::unavailable("the import's reader stopped");
            while let Some(batch) = batches.recv().await.ok_or_else(broke)?? {
                run.store(&batch).await?;
                progress(run.imported);
            }
            self.prepare().await.map(drop)
        };
        match result.await {
            Ok(()) => Ok(run.imported),
            Err(error) => {
                Err(ImportFailure { imported: run.imported, in_doubt: run.in_doubt, error })
            }
        }
    }
}

/// Sends batches, then `None` or the error that ended the file.
fn parse(
    input: impl Read + 'static,
    spec: &CollectionSpec,
    key_field: Option<&FieldPath>,
    batches: &mpsc::Sender<Result<Option<Vec<Parsed>>>>,
) {
    let mut reader = match ImportFile::open(input) {
        Ok(reader) => reader,
        Err(error) => return drop(batches.blocking_send(Err(error))),
    };
    let mut batch = Vec::new();
    let mut bytes = 0;
    let mut ordinal = 0;
    let ending = loop {
        ordinal += 1;
        let next = reader.next().and_then(|next| {
            let Some((place, json)) = next else { return Ok(None) };
            let (key, body) =
                identify(json, spec, key_field, ordinal).map_err(|e| e.context(place))?;
            Ok(Some(Parsed { place, key, body }))
        });
        let Ok(Some(document)) = next else { break next.map(|_| None) };
        bytes += document.body.as_str().len();
        batch.push(document);
        if batch.len() >= BATCH_DOCUMENTS || bytes >= BATCH_BYTES {
            bytes = 0;
            if batches.blocking_send(Ok(Some(std::mem::take(&mut batch)))).is_err() {
                return;
            }
        }
    };
    if batch.is_empty() || batches.blocking_send(Ok(Some(batch))).is_ok() {
        let _ = batches.blocking_send(ending);
    }
}

fn identify(
    Split { key: own, mut body }: Split,
    spec: &CollectionSpec,
    key_field: Option<&FieldPath>,
    ordinal: u64,
) -> Result<(Key, Body)> {
    let no_key = |path| Error::invalid(format!("the document has no `{path}` to be its key"));
    // Looking inside a copy keeps the parsed form out of the batch.
    if spec.tag.is_some() {
        body = Body::split(spec.tagged(body.unparsed().json()?.clone())?)?.1;
    }
    let key = match key_field {
        Some(path) if path.names() != [KEY_FIELD] => {
            let found =
                path.find(body.unparsed().json()?).filter(|found| !found.is_null()).cloned();
            let key = Key::new(found.ok_or_else(|| no_key(path))?)?;
            key.check_same(own.as_ref()).map(|()| key)?
        }
        Some(path) => own.ok_or_else(|| no_key(path))?,
        // The place keeps equal documents apart and the file's order; the hash keeps files apart.
        None => own.unwrap_or_else(|| {
            format!("{ordinal:010}-{:.16}", blake3::hash(body.as_str().as_bytes()).to_hex()).into()
        }),
    };
    key.check_writable().map(|()| (key, body))
}

struct Importer<'a> {
    collection: &'a Collection,
    on_conflict: OnConflict,
    imported: Imported,
    in_doubt: u64,
}

impl Importer<'_> {
    /// First assumes that every key is free, and looks at what is stored only once one is not.
    async fn store(&mut self, mut batch: &[Parsed]) -> Result<()> {
        let lockable = self.collection.prepare().await?;
        if self.on_conflict == OnConflict::Replace
            && (lockable || self.collection.spec().tag.is_some())
        {
            return self.replace_one_by_one(batch).await;
        }
        let mut dispositions = vec![Disposition::Store; batch.len()];
        let mut stuck = 0;
        while let Some(first) = batch.first() {
            let (done, refusal) = self.load(batch, &dispositions).await?;
            let place = batch.get(done).unwrap_or(first).place;
            batch = &batch[done..];
            // A key can be taken and freed again between a look and a write, but not for ever.
            stuck = if done == 0 { stuck + 1 } else { 0 };
            match refusal {
                Some(error) if error.kind() != ErrorKind::Conflict || stuck > 3 => {
                    return Err(error.context(place));
                }
                _ if batch.is_empty() => {}
                // The store only paused, so the remaining fates stand.
                None if done < dispositions.len() => drop(dispositions.drain(..done)),
                _ => dispositions = self.dispositions(batch).await?,
            }
        }
        Ok(())
    }

    /// Carries out the fates of a batch's first documents, and returns how many are dealt with.
    async fn load(
        &mut self,
        batch: &[Parsed],
        dispositions: &[Disposition],
    ) -> Result<(usize, Option<Error>)> {
        let storage = &self.collection.storage;
        let source = &self.collection.spec().source;
        let new: Vec<_> = (0..dispositions.len())
            .filter(|place| dispositions[*place] == Disposition::Store)
            .collect();
        let documents: Vec<_> = new
            .iter()
            .map(|place| (batch[*place].key.clone(), batch[*place].body.clone()))
            .collect();
        let on_existing = if self.on_conflict == OnConflict::Replace {
            OnExisting::Replace
        } else {
            OnExisting::Stop
        };
        let loaded = storage
            .backend()
            .write(|b| b.load(storage.namespace(), source, documents, on_existing))
            .await;
        let Loaded { stored, refusal } =
            loaded.inspect_err(|_| self.in_doubt = dispositions.len() as u64)?;
        let done = new.get(stored).copied().unwrap_or(dispositions.len());
        for disposition in &dispositions[..done] {
            *match disposition {
                Disposition::Store => &mut self.imported.stored,
                Disposition::Unchanged => &mut self.imported.unchanged,
                Disposition::Skip => &mut self.imported.skipped,
            } += 1;
        }
        Ok((done, refusal))
    }

    /// What to do with each document, up to the first that must stop the import.
    async fn dispositions(&self, batch: &[Parsed]) -> Result<Vec<Disposition>> {
        let digest = |body: &Body| blake3::hash(body.as_str().as_bytes());
        let keys = batch.iter().map(|document| &document.key);
        let mut taken = self.collection.digests(keys, |found| digest(&found.body)).await?;
        let mut dispositions = Vec::new();
        for Parsed { place, key, body } in batch {
            dispositions.push(match taken.get(key) {
                None => Disposition::Store,
                Some(stored) if *stored == digest(body) => Disposition::Unchanged,
                Some(_) if self.on_conflict == OnConflict::Skip => Disposition::Skip,
                Some(_) if dispositions.is_empty() => {
                    let fault =
                        "is taken by a different document, in the store or earlier in the file";
                    let error =
                        Error::new(ErrorKind::Conflict, format!("{place}: the key {key} {fault}"));
                    return Err(error.with_remedy(lockstead_core::Remedy::ResolveConflicts));
                }
                Some(_) => break,
            });
            taken.entry(key.clone()).or_insert_with(|| digest(body));
        }
        Ok(dispositions)
    }

    /// The way that waits for document locks and spares other types' documents.
    async fn replace_one_by_one(&mut self, batch: &[Parsed]) -> Result<()> {
        for Parsed { place, key, body } in batch {
            self.collection.write(key.clone(), Expect::Anything, body.clone()).await.map_err(
                |error| {
                    self.in_doubt = u64::from(error.is_in_doubt());
                    error.context(place)
                },
            )?;
            self.imported.stored += 1;
        }
        Ok(())
    }
}
