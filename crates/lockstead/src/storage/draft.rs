//! Writing a manifest for storage that exists.

use std::{collections::BTreeSet, fmt::Write};

use futures_util::TryStreamExt;
use lockstead_core::{CollectionName, IndexField, IndexSpec, Result, ServiceName, seam::Location};

use super::{
    CollectionSpec, PublishedView, Storage, StoredCollection, TypeTag, lockable_key,
    plan::VIEW_KEYS,
};
use crate::context::decode;

const UNNAMEABLE: &str = "is left out, since Lockstead cannot use its name";

/// The line of a manifest about a database that no service can be named after.
pub(crate) fn unnameable_database_comment(database: &str) -> String {
    format!("# The database {database:?} {UNNAMEABLE}.\n")
}

/// The table of a service whose name does not say where it is.
pub(crate) fn location_table(
    service: &ServiceName,
    Location { bucket, scope }: &Location,
) -> String {
    let scope = scope.as_ref().map(|scope| format!("scope = {}\n", quoted(scope)));
    format!("\n[services.{service}]\nbucket = {}\n{}", quoted(bucket), scope.unwrap_or_default())
}

/// One collection's part of a manifest.
struct Table {
    spec: CollectionSpec,
    comments: Vec<String>,
}

impl Table {
    fn new(name: CollectionName) -> Self {
        Self { spec: CollectionSpec::new(name), comments: Vec::new() }
    }

    fn show(&mut self, view: Option<PublishedView>) {
        if let Some(PublishedView { source, tag, public, .. }) = view {
            self.spec = CollectionSpec { source, tag, public, ..self.spec.clone() };
        }
    }
}

/// Declares an index that covers one type of a physical collection. If no table is for that type,
/// it gets one, named after the last word of its tag.
fn add_typed(tables: &mut Vec<Table>, source: &CollectionName, mut index: IndexSpec) -> Option<()> {
    let values = std::mem::take(&mut index.shape.unique_among);
    let field = index.shape.fields.first()?.to_declaration();
    if index.shape.fields.len() > 1 {
        index.shape.fields.remove(0);
    }
    let is_for_it = |tag: &TypeTag| {
        tag.field == field && BTreeSet::from_iter(tag.values()) == BTreeSet::from_iter(&values)
    };
    let known = tables.iter().position(|table| {
        table.spec.source == *source && table.spec.tag.as_ref().is_some_and(is_for_it)
    });
    let place = known.unwrap_or(tables.len());
    if known.is_none() {
        // A class's full name is likelier than an alias to be what writes add.
        let value = values.iter().max_by_key(|value| value.len())?.clone();
        let word: String = value
            .rsplit('.')
            .next()?
            .chars()
            .filter(char::is_ascii_alphanumeric)
            .take(100)
            .collect();
        let names = (1..).map(|number| {
            format!(
                "{}{}",
                word.to_ascii_lowercase(),
                if number == 1 { String::new() } else { number.to_string() }
            )
        });
        let name = names
            .filter_map(|name| name.parse().ok())
            .find(|name| tables.iter().all(|table| table.spec.name != *name))?;
        let aliases = values.iter().filter(|other| **other != value).cloned().collect();
        let tag = Some(TypeTag { field, value, aliases, untagged: false });
        let spec = CollectionSpec { source: source.clone(), tag, ..CollectionSpec::new(name) };
        spec.check().ok()?;
        tables.push(Table { spec, comments: Vec::new() });
    }
    tables[place].spec.indexes.push(index);
    Some(())
}

impl Storage {
    /// Adds this service's tables to a manifest.
    pub(crate) async fn draft(&self, text: &mut String) -> Result<()> {
        let service = &self.name;
        let inventory = self.inventory().await?;
        let mut views = self.published_views().await?;
        for name in &inventory.unnameable {
            let _ = writeln!(text, "\n# {service}: the collection {name:?} {UNNAMEABLE}.");
        }
        let mut tables = Vec::new();
        let has_several = inventory.collections.len() > 1;
        for StoredCollection { spec, differences, mut undeclarable, looks_unused, .. } in
            inventory.collections
        {
            let name = spec.name.clone();
            if looks_unused && has_several {
                let _ = writeln!(
                    text,
                    "\n# `{name}` of {service} has no index, and looks unused. Declare it if it has documents."
                );
                continue;
            }
            let mut table = Table::new(name.clone());
            table.spec.lockable = self.records().exists(&lockable_key(&name)).await?;
            let (plain, typed): (Vec<_>, Vec<_>) =
                spec.indexes.into_iter().partition(|index| index.shape.unique_among.is_empty());
            table.spec.indexes = plain;
            let own_view =
                views.extract_if(.., |(own, view)| *own == name && view.source == name).next();
            table.show(own_view.map(|(_, view)| view));
            let place = tables.len();
            tables.push(table);
            for (name, view) in views.extract_if(.., |(_, view)| view.source == name) {
                let mut table = Table::new(name);
                table.show(Some(view));
                tables.push(table);
            }
            for index in typed {
                let index_name = index.name.to_string();
                if add_typed(&mut tables, &name, index).is_none() {
                    undeclarable.push(index_name);
                }
            }
            let fate = "cannot be declared here, and pruning would remove it";
            let comments = &mut tables[place].comments;
            comments.extend(
                undeclarable.iter().map(|index| format!("the index {index:?} of `{name}` {fate}.")),
            );
            comments.extend(
                differences
                    .iter()
                    .map(|difference| format!("{difference}. A manifest does not say that.")),
            );
        }
        for (name, view) in views {
            let mut table = Table::new(name);
            table.show(Some(view));
            tables.push(table);
        }
        for (place, table) in tables.iter().enumerate() {
            let CollectionSpec { name, source, .. } = &table.spec;
            // A view may have the name of another physical collection.
            let is_displaced = name != source
                && tables
                    .iter()
                    .enumerate()
                    .any(|(at, other)| at != place && other.spec.name == *name);
            let _ = match is_displaced {
                true => writeln!(
                    text,
                    "\n# {service}: `{name}` is also a public view of `{source}`. Declare it by hand."
                ),
                false => write!(
                    text,
                    "\n[services.{service}.collections.{}]\n{}",
                    table_key(name),
                    lines(&table.spec)
                ),
            };
            for comment in &table.comments {
                let _ = writeln!(text, "# {service}: {comment}");
            }
        }
        Ok(())
    }

    async fn published_views(&self) -> Result<Vec<(CollectionName, PublishedView)>> {
        let records: Vec<_> = self.records().between(VIEW_KEYS, 512).try_collect().await?;
        let mut views = Vec::new();
        for record in records {
            let name = record.key.strip_prefix(VIEW_KEYS[0]).unwrap_or_default().parse()?;
            let view: PublishedView = decode(&record)?;
            if !view.public.is_empty() {
                views.push((name, view));
            }
        }
        Ok(views)
    }
}

fn line(IndexSpec { name, shape }: &IndexSpec) -> String {
    let unique = if shape.unique { ", unique = true" } else { "" };
    let fields: Vec<_> = shape.fields.iter().map(IndexField::to_declaration).collect();
    format!("{{ name = {}, fields = {}{unique} }},", quoted(name), list(&fields))
}

fn table_key(name: &CollectionName) -> String {
    if name.as_str().contains('.') { quoted(name) } else { name.to_string() }
}

/// The lines of a collection's table.
fn lines(spec: &CollectionSpec) -> String {
    let mut lines = String::new();
    if spec.source != spec.name {
        let _ = writeln!(lines, "source = {}", quoted(&spec.source));
    }
    if let Some(tag) = spec.tag.as_ref().and_then(|tag| toml::Value::try_from(tag).ok()) {
        let _ = writeln!(lines, "type = {tag}");
    }
    if !spec.public.is_empty() {
        let _ = writeln!(lines, "public = {}", list(&spec.public));
    }
    if spec.lockable {
        lines.push_str("lockable = true\n");
    }
    if !spec.indexes.is_empty() {
        let indexes: Vec<_> = spec.indexes.iter().map(line).collect();
        let _ = writeln!(lines, "indexes = [\n  {}\n]", indexes.join("\n  "));
    }
    lines
}

fn quoted(item: &impl ToString) -> String {
    toml::Value::String(item.to_string()).to_string()
}

fn list(items: &[impl ToString]) -> String {
    format!("[{}]", items.iter().map(quoted).collect::<Vec<_>>().join(", "))
}
