//! One run of an `UPDATE` or a `DELETE`: reading its matches a step ahead of its writes, and counting.

use std::{collections::VecDeque, fmt, sync::Arc};

use lockstead_core::{
    Document, Error, ErrorKind, Key, Reservation, Result,
    query::{Action, Meter},
    seam::Position,
};

use super::edit::{Edited, Editor, Edits};
use crate::documents::{
    Batch,
    query::{Selection, cursor::Cursor, evaluator::offload},
};

/// The most documents that are read for one step, and about the most bytes.
const STEP_DOCUMENTS: usize = 500;
const STEP_BYTES: usize = 1 << 20;

/// How far an `UPDATE` or a `DELETE` has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Progress {
    /// The documents that it has updated or deleted.
    pub changed: u64,
    /// Those, and the matches that were already as it would leave them.
    pub matched: u64,
    /// Further documents whose write got no answer, and so may have changed. Only a failure leaves any.
    pub in_doubt: u64,
}

/// An `UPDATE` or a `DELETE` under way. It changes documents only during [`next`](Self::next), so it
/// can be dropped between steps, and its [progress](Self::progress) is then exact.
pub struct MutationRun {
    editor: Arc<Editor>,
    matches: Matches,
    /// The next step's edits, which were worked out during the last step's writes.
    ahead: Option<Edits>,
    limit: Option<u64>,
    progress: Progress,
    /// What stops it, once the rows of the step that met it have been given out.
    failure: Option<Error>,
    rows_memory: Reservation,
}

impl fmt::Debug for MutationRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MutationRun").field(&self.progress).finish()
    }
}

impl MutationRun {
    pub(in crate::documents::query) fn new(selection: Selection, action: Action) -> Result<Self> {
        let limit = selection.query.window()?.1;
        let rows_memory = selection.memory.empty();
        let matches = Matches {
            cursor: None,
            queue: VecDeque::new(),
            queue_memory: selection.memory.empty(),
            last_key: None,
            taken: 0,
            scan_limit: None,
            has_ended: false,
        };
        let editor = Arc::new(Editor { selection, action });
        let progress = Progress::default();
        Ok(Self { editor, matches, ahead: None, limit, progress, failure: None, rows_memory })
    }

    /// How far it has got.
    pub fn progress(&self) -> Progress {
        self.progress
    }

    /// Changes the next few hundred documents, and returns their rows of `RETURNING`, if there is one,
    /// as JSON. It returns `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<String>>> {
        let step = match &self.failure {
            Some(failure) => Err(failure.clone()),
            None => self.step().await,
        };
        step.map_err(|cause| {
            self.failure = Some(cause.clone());
            self.stopped_by(cause)
        })
    }

    /// Runs the remaining steps.
    pub async fn finish(mut self) -> Result<Progress> {
        while self.next().await?.is_some() {}
        Ok(self.progress)
    }

    /// An error that says how far the run had got when `cause` stopped it.
    pub fn stopped_by(&self, cause: Error) -> Error {
        let Progress { changed, in_doubt, .. } = self.progress;
        let plural = if changed == 1 { "" } else { "s" };
        let mut summary = format!("stopped after changing {changed} document{plural}");
        if in_doubt > 0 {
            summary += &format!(", and perhaps {in_doubt} more");
        }
        match cause.is_transient() && changed + in_doubt > 0 {
            // Its kind must not tell the caller that nothing was written.
            true => {
                let cause = cause.to_string().replace("; it is safe to retry", "");
                let advice = "a second run changes them again if they still match";
                Error::new(ErrorKind::OutcomeUnknown, format!("{summary}; {advice}: {cause}"))
            }
            false if changed > 0 => {
                let message =
                    cause.to_string().replace("nothing was written", "nothing more was written");
                Error::new(cause.kind(), format!("{summary}: {message}")).with_source(cause)
            }
            false => cause.context(summary),
        }
    }

    async fn step(&mut self) -> Result<Option<Vec<String>>> {
        let editor = Arc::clone(&self.editor);
        let wanted = self.limit.map(|limit| limit.saturating_sub(self.progress.matched));
        let edits = match self.ahead.take() {
            Some(edits) => edits,
            None => self.matches.next_edits(&editor, wanted).await?,
        };
        if edits.all.is_empty() {
            return self.check_unused_fences().await.map(|()| None);
        }
        // Under a limit, how many more are wanted depends on this step.
        let read_ahead = async {
            if wanted.is_some() {
                Ok(None)
            } else {
                self.matches.next_edits(&editor, None).await.map(Some)
            }
        };
        let (results, ahead) = tokio::join!(editor.write(edits.all), read_ahead);
        drop(edits.memory);
        let documents = self.count(results);
        match ahead {
            Ok(ahead) => self.ahead = ahead,
            Err(error) => _ = self.failure.get_or_insert(error),
        }
        self.rows(documents).await.map(Some)
    }

    /// Counts a step's results, and returns the documents that matched.
    fn count(&mut self, results: Vec<Result<Option<Edited>>>) -> Vec<Document> {
        let mut documents = Vec::new();
        for result in results {
            match result {
                Ok(Some(Edited { document, has_changed })) => {
                    self.progress.matched += 1;
                    self.progress.changed += u64::from(has_changed);
                    documents.push(document);
                }
                Ok(None) => {}
                Err(error) if error.is_in_doubt() => {
                    self.progress.in_doubt += 1;
                    self.failure = Some(error);
                }
                Err(error) => _ = self.failure.get_or_insert(error),
            }
        }
        documents
    }

    async fn rows(&mut self, documents: Vec<Document>) -> Result<Vec<String>> {
        let editor = Arc::clone(&self.editor);
        let memory = editor.selection.memory.clone();
        if editor.selection.query.projection.is_empty() {
            return Ok(Vec::new());
        }
        self.rows_memory = memory.empty();
        let mut held = memory.empty();
        let work = move |new_meter: &dyn Fn() -> Meter| {
            let mut rows = Vec::with_capacity(documents.len());
            for document in documents {
                let row = editor.selection.project_as_json(&document, &new_meter())?;
                held.grow(row.len())?;
                rows.push(row);
            }
            Ok((rows, held))
        };
        let (rows, held) = offload(&memory, work).await?;
        self.rows_memory = held;
        Ok(rows)
    }

    /// A statement that had nothing to write must still fail if its lock has passed on.
    async fn check_unused_fences(&mut self) -> Result<()> {
        let collection = self.editor.selection.collection()?;
        if self.progress.changed > 0 || collection.fences.is_empty() {
            return Ok(());
        }
        collection
            .fences
            .iter()
            .fold(Batch::new(&collection.storage), Batch::fenced)
            .commit()
            .await
            .map(drop)
    }
}

/// The matching documents. A scan in key order can be taken up again where it ended.
struct Matches {
    cursor: Option<Cursor>,
    queue: VecDeque<Document>,
    queue_memory: Reservation,
    last_key: Option<Key>,
    /// How many the current scan has given, and how many it was asked for.
    taken: u64,
    scan_limit: Option<u64>,
    has_ended: bool,
}

impl Matches {
    /// The edits for up to `wanted` more documents. There are none at the end.
    async fn next_edits(&mut self, editor: &Arc<Editor>, wanted: Option<u64>) -> Result<Edits> {
        let selection = &editor.selection;
        let most =
            wanted.map_or(STEP_DOCUMENTS, |wanted| wanted.min(STEP_DOCUMENTS as u64) as usize);
        let mut bytes: usize = self.queue.iter().map(|document| document.body.as_str().len()).sum();
        while self.queue.len() < most && bytes < STEP_BYTES && !self.has_ended {
            let Some(document) = self.next(selection, wanted).await? else { continue };
            bytes += document.body.as_str().len();
            self.queue_memory.resize(bytes)?;
            self.queue.push_back(Document { body: document.body.unparsed(), ..document });
        }
        if self.queue.is_empty() {
            return Ok(Edits { all: Vec::new(), memory: selection.memory.empty() });
        }
        // So that it is known whether the collection is lockable.
        selection.collection()?.prepare_to_delete().await?;
        editor.prepare(&mut self.queue, None).await
    }

    /// The next document, or `None` at the end of a scan.
    async fn next(
        &mut self,
        selection: &Selection,
        wanted: Option<u64>,
    ) -> Result<Option<Document>> {
        let offset = selection.query.window()?.0;
        let can_resume = selection.query.order.is_empty() && offset == 0;
        let cursor = match &mut self.cursor {
            Some(cursor) => cursor,
            None => {
                let after = self.last_key.clone().map(|key| Position { values: Vec::new(), key });
                self.taken = 0;
                self.scan_limit = wanted;
                self.cursor.insert(selection.matches((offset, wanted), after).await?)
            }
        };
        match cursor.next().await {
            Ok(Some(document)) => {
                self.taken += 1;
                self.last_key = Some(document.key.clone());
                return Ok(Some(document));
            }
            // More are wanted if some of those that the limit let through no longer matched.
            Ok(None) => self.has_ended = !can_resume || self.scan_limit != Some(self.taken),
            // A long run outlives its snapshot, and may meet a failover.
            Err(error) if error.is_transient() && can_resume && self.taken > 0 => {}
            Err(error) => return Err(error),
        }
        self.cursor = None;
        Ok(None)
    }
}
