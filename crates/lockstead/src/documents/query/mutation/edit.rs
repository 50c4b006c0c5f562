//! Working out what becomes of each matching document, and writing that.

use std::{collections::VecDeque, sync::Arc};

use futures_util::future::join_all;
use lockstead_core::{
    Body, Document, ErrorKind, Key, Reservation, Result, Revision,
    query::{Action, Expr, Meter, Row},
    seam::Expect,
    value,
};

use super::super::{Selection, evaluator::offload};
use crate::documents::{Batch, attempts::Attempts};

/// The edits of one step end with the one that takes them past this.
const STEP_BYTES: usize = 4 << 20;

/// What is to become of one document.
#[derive(Clone)]
pub(super) struct Edit {
    key: Key,
    read_at: Revision,
    fate: Fate,
}

#[derive(Clone)]
enum Fate {
    /// It matches and is already as the statement would leave it. No write shows a change that is none.
    Stays(Body),
    Becomes(Body),
    Goes(Body),
}

/// A matching document after its edit.
pub(super) struct Edited {
    /// As it now is or, if it was deleted, as it last was.
    pub document: Document,
    pub has_changed: bool,
}

impl Edit {
    fn add_to(&self, batch: Batch, selection: &Selection) -> Result<Batch> {
        let body = match &self.fate {
            Fate::Stays(_) => return Ok(batch),
            Fate::Becomes(body) => Some(body.clone()),
            Fate::Goes(_) => None,
        };
        Ok(batch.push(
            selection.collection()?,
            self.key.clone(),
            Expect::Revision(self.read_at),
            body,
        ))
    }

    fn is_write(&self) -> bool {
        !matches!(self.fate, Fate::Stays(_))
    }

    fn body(&self) -> &Body {
        let (Fate::Stays(body) | Fate::Becomes(body) | Fate::Goes(body)) = &self.fate;
        body
    }

    fn done(self, revision: Option<Revision>) -> Edited {
        let has_changed = self.is_write();
        let body = self.body().clone();
        let document = Document { key: self.key, revision: revision.unwrap_or(self.read_at), body };
        Edited { document, has_changed }
    }
}

/// Some edits, and the memory that covers them.
pub(super) struct Edits {
    pub all: Vec<Edit>,
    pub memory: Reservation,
}

/// A statement's query and its action.
pub(super) struct Editor {
    pub selection: Selection,
    pub action: Action,
}

impl Editor {
    /// Takes documents off a queue and works out their edits. Those that fail `condition` get none.
    pub(super) async fn prepare(
        self: &Arc<Self>,
        queue: &mut VecDeque<Document>,
        condition: Option<Expr>,
    ) -> Result<Edits> {
        let has_bson_types = self.selection.storage.backend().known_capabilities().has_bson_types;
        let editor = Arc::clone(self);
        let mut documents = std::mem::take(queue);
        let mut edits = Edits { all: Vec::new(), memory: self.selection.memory.empty() };
        let work = move |new_meter: &dyn Fn() -> Meter| {
            while edits.memory.bytes() < STEP_BYTES
                && let Some(document) = documents.pop_front()
            {
                let edit = editor.edit(&document, condition.as_ref(), has_bson_types, &new_meter());
                if let Some(edit) =
                    edit.map_err(|e| e.context(format_args!("document {}", document.key)))?
                {
                    // The store makes copies of its own.
                    edits.memory.grow(4 * edit.body().as_str().len())?;
                    edits.all.push(edit);
                }
            }
            Ok((edits, documents))
        };
        let (edits, rest) = offload(&self.selection.memory, work).await?;
        *queue = rest;
        Ok(edits)
    }

    fn edit(
        &self,
        document: &Document,
        condition: Option<&Expr>,
        has_bson_types: bool,
        meter: &Meter,
    ) -> Result<Option<Edit>> {
        let Document { key, revision, body } = document;
        meter.reserve(value::parsed_size(body.as_str().as_bytes()))?;
        let row = || Row::new(document).map(|row| row.metered(meter));
        if let Some(condition) = condition
            && !row()?.satisfies(condition)?
        {
            return Ok(None);
        }
        let fate = match &self.action {
            Action::Delete => Fate::Goes(body.unparsed()),
            Action::Update(assignments) => match row()?.assigned(assignments, has_bson_types)? {
                fields if fields == *body.json()? => Fate::Stays(body.unparsed()),
                fields => Fate::Becomes(self.selection.collection()?.edited(fields)?),
            },
        };
        Ok(Some(Edit { key: key.clone(), read_at: *revision, fate }))
    }

    /// Writes some edits. The result for one is `None` if its document no longer matches.
    pub(super) async fn write(self: &Arc<Self>, edits: Vec<Edit>) -> Vec<Result<Option<Edited>>> {
        match self.write_together(&edits).await {
            Some(Ok(revisions)) => {
                let mut revisions = revisions.into_iter();
                let done = |edit: Edit| {
                    let revision = edit.is_write().then(|| revisions.next()).flatten().flatten();
                    Ok(Some(edit.done(revision)))
                };
                edits.into_iter().map(done).collect()
            }
            Some(Err(error)) if error.is_transient() => {
                edits.iter().filter(|edit| edit.is_write()).map(|_| Err(error.clone())).collect()
            }
            // Writes that are made at one moment share their requests to a server.
            _ => self.write_apart(edits).await,
        }
    }

    /// A unique value may be free only once an earlier document has given it up. So the edits that
    /// meet a duplicate are tried again in their order, up to the first that still does.
    async fn write_apart(self: &Arc<Self>, edits: Vec<Edit>) -> Vec<Result<Option<Edited>>> {
        let is_duplicate = |result: &Result<_>| {
            result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Duplicate)
        };
        let mut results =
            join_all(edits.iter().map(|edit| self.write_while_matching(edit.clone()))).await;
        for (edit, result) in
            edits.into_iter().zip(&mut results).filter(|(_, result)| is_duplicate(result))
        {
            let key = edit.key.clone();
            *result = self
                .write_while_matching(edit)
                .await
                .map_err(|e| e.context(format_args!("document {key}")));
            if result.is_err() {
                break;
            }
        }
        results
    }

    /// Tries one commit for all, where that is quicker and keeps nobody waiting for a document's lock.
    async fn write_together(&self, edits: &[Edit]) -> Option<Result<Vec<Option<Revision>>>> {
        let Selection { storage, .. } = &self.selection;
        let is_lockable = self.selection.collection().ok()?.known.lockable.get() != Some(&false);
        if is_lockable
            || storage.backend().known_capabilities().has_round_trips
            || !edits.iter().any(Edit::is_write)
        {
            return None;
        }
        let batch = edits
            .iter()
            .try_fold(Batch::new(storage), |batch, edit| edit.add_to(batch, &self.selection));
        Some(batch.ok()?.commit().await)
    }

    async fn write_while_matching(self: &Arc<Self>, mut edit: Edit) -> Result<Option<Edited>> {
        let Selection { storage, query, .. } = &self.selection;
        let mut attempts = Attempts::up_to(Attempts::FOR_STATEMENTS);
        while edit.is_write() {
            match edit.add_to(Batch::new(storage), &self.selection)?.commit().await {
                Ok(mut revisions) => return Ok(Some(edit.done(revisions.pop().flatten()))),
                Err(error) => attempts.pause_after(error).await?,
            }
            let mut current =
                self.selection.collection()?.get(&edit.key).await?.into_iter().collect();
            let Some(again) = self.prepare(&mut current, query.filter.clone()).await?.all.pop()
            else {
                return Ok(None);
            };
            edit = again;
        }
        Ok(Some(edit.done(None)))
    }
}
