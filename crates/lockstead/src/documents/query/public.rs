//! What other services see of a service: its declared public fields, and its keys.
//!
//! A query may filter, unnest and sort only on paths that are wholly public, so it runs on the real
//! documents and cannot depend on anything else in them. Results and groups are made from pruned
//! documents.

use std::{fmt, sync::Arc};

use lockstead_core::{
    Body, CollectionName, Document, Error, ErrorKind, FieldPath, Key, Result, Revision,
    ServiceName,
    query::{Expr, Parameters, Projection, Query, Statement},
};

use super::Selection;
use crate::{
    context::Freshness,
    documents::Collection,
    storage::{CollectionSpec, Declarers, KnownCollection, PublishedView, Storage, view_key},
};

/// A service as another one may read it.
#[derive(Clone)]
pub struct PublicView(Arc<Storage>);

impl fmt::Debug for PublicView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PublicView({})", self.0.namespace())
    }
}

impl PublicView {
    pub(crate) fn new(storage: Arc<Storage>) -> Self {
        Self(storage)
    }

    /// The service that it shows.
    pub fn service(&self) -> &ServiceName {
        &self.0.name
    }

    /// Parses a `SELECT` statement, and refuses it if it names a field that is not public.
    pub async fn query(&self, statement: &str, parameters: &Parameters) -> Result<Selection> {
        self.statement(statement.parse::<Statement>()?.bind(parameters)?).await
    }

    /// The same for a statement that is parsed and bound. One that would change anything is refused.
    pub async fn statement(&self, statement: Statement) -> Result<Selection> {
        match statement {
            Statement::Query(query) => self.select(query).await,
            Statement::Mutation(_) => Err(read_only()),
        }
    }

    /// Checks a query, and refuses it if it names a field that is not public.
    pub async fn select(&self, mut query: Query) -> Result<Selection> {
        let Some(name) = &query.collection else { return Selection::new(&self.0, None, query) };
        let collection = self.collection(name).await?;
        let public = &collection.spec().public;
        let results = query.projection.iter_mut().map(Projection::expr);
        results
            .chain(&mut query.group_by)
            .chain(&mut query.having)
            .try_for_each(|expr| check(expr, public, true))?;
        let unnested = query.unnests.iter_mut().map(|unnest| &mut unnest.array);
        let sorted = query.order.iter_mut().map(|term| &mut term.expr);
        unnested
            .chain(&mut query.filter)
            .chain(sorted)
            .try_for_each(|expr| check(expr, public, false))?;
        Ok(Selection { is_public: true, ..collection.select(query)? })
    }

    /// The public fields of one document.
    pub async fn get(&self, collection: &str, key: impl Into<Key>) -> Result<Option<Document>> {
        let collection = self.collection(&collection.parse()?).await?;
        collection
            .get(key)
            .await?
            .map(|document| pruned(&document, &collection.spec().public))
            .transpose()
    }

    /// The collection as its owner published it. A reader's own declaration has no say.
    async fn collection(&self, name: &CollectionName) -> Result<Collection> {
        let storage = &self.0;
        let view = storage.records().get(&view_key(name), Freshness::Latest).await;
        let view = view.map_err(|error| match error.kind() {
            ErrorKind::Denied => error.context(format_args!(
                "this database user cannot read `{}`; ask that service's `lockstead serve` for its public view", storage.name
            )),
            _ => error,
        })?;
        let Some(view) = view.filter(|view: &PublishedView| !view.public.is_empty()) else {
            let fault = format!(
                "`{}/{name}` has no public fields; its owner declares them under `public` and applies that",
                storage.name
            );
            return Err(Error::new(ErrorKind::Denied, fault));
        };
        let spec = CollectionSpec {
            source: view.source,
            tag: view.tag,
            public: view.public,
            ..CollectionSpec::new(name.clone())
        };
        Ok(Collection::new(Arc::clone(storage), KnownCollection::new(spec, Declarers::CODE)))
    }
}

pub(super) fn read_only() -> Error {
    Error::new(ErrorKind::Denied, "a public view is read-only")
}

/// Refuses any read of a path that is not public. A result may also read a parent of public
/// fields, since it sees only those. The error is the same whether or not the field exists.
fn check(expr: &mut Expr, public: &[FieldPath], is_result: bool) -> Result<()> {
    if *expr == Expr::Revision {
        let fault =
            "META().cas is not public, since it changes with internal fields; there is META().id";
        return Err(Error::new(ErrorKind::Denied, fault));
    }
    let (Expr::Document, names) = expr.root_and_names() else {
        return expr.for_each_child(|child| check(child, public, is_result));
    };
    let allows = |path: &FieldPath| {
        names.starts_with(path.names()) || is_result && path.names().starts_with(&names)
    };
    if public.iter().any(allows) {
        return Ok(());
    }
    let public: Vec<_> = public.iter().map(FieldPath::to_string).collect();
    Err(Error::new(
        ErrorKind::Denied,
        format!("{expr} is not a public field; those are {}", public.join(", ")),
    ))
}

pub(super) fn pruned(document: &Document, public: &[FieldPath]) -> Result<Document> {
    let source = document.body.json()?;
    let kept =
        FieldPath::nest(public.iter().filter_map(|path| Some((path, path.find(source)?.clone()))));
    // A real revision may be a hash of the whole body, against which guesses could be checked.
    Ok(Document {
        key: document.key.clone(),
        revision: Revision(0),
        body: Body::stored(kept.to_string()),
    })
}
