//! Writing a manifest for storage that exists.

use std::fmt::Write;

use futures_util::TryStreamExt;
use lockstead_core::{CollectionName, IndexField, IndexSpec, Result};

use super::{PublishedView, Storage, StoredCollection, lockable_key, plan::VIEW_KEYS};
use crate::context::decode;

const UNNAMEABLE: &str = "is left out, since Lockstead cannot use its name";

/// The line of a manifest about a database that no service can be named after.
pub(crate) fn unnameable_database_comment(database: &str) -> String {
    format!("# The database {database:?} {UNNAMEABLE}.\n")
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
        for StoredCollection { spec, differences, mut undeclarable, .. } in inventory.collections {
            let name = &spec.name;
            let _ = writeln!(text, "\n[services.{service}.collections.{}]", table_key(name));
            for (_, view) in views.extract_if(.., |(own, view)| own == name && view.source == *name)
            {
                text.push_str(&view_lines(name, &view));
            }
            if self.records().exists(&lockable_key(name)).await? {
                text.push_str("lockable = true\n");
            }
            let (plain, typed): (Vec<_>, Vec<_>) =
                spec.indexes.iter().partition(|index| index.shape.unique_among.is_empty());
            if !plain.is_empty() {
                let lines: Vec<_> = plain.into_iter().map(line).collect();
                let _ = writeln!(text, "indexes = [\n  {}\n]", lines.join("\n  "));
            }
            undeclarable.extend(typed.iter().map(|index| index.name.to_string()));
            for index in undeclarable {
                let fate = "cannot be declared here, and pruning would remove it";
                let _ = writeln!(text, "# {service}: the index {index:?} of `{name}` {fate}.");
            }
            for difference in differences {
                let _ = writeln!(text, "# {service}: {difference}. A manifest does not say that.");
            }
        }
        for (name, view) in views {
            // A table of this name may have been written for a physical collection.
            let table = format!("[services.{service}.collections.{}]", table_key(&name));
            let _ = match text.contains(&table) {
                true => writeln!(
                    text,
                    "\n# {service}: `{name}` is also a public view of `{}`. Declare it by hand.",
                    view.source
                ),
                false => write!(text, "\n{table}\n{}", view_lines(&name, &view)),
            };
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

/// The lines of a collection's table that declare its view.
fn view_lines(name: &CollectionName, view: &PublishedView) -> String {
    let mut lines = String::new();
    if view.source != *name {
        let _ = writeln!(lines, "source = {}", quoted(&view.source));
    }
    if let Some(tag) = view.tag.as_ref().and_then(|tag| toml::Value::try_from(tag).ok()) {
        let _ = writeln!(lines, "type = {tag}");
    }
    lines + &format!("public = {}\n", list(&view.public))
}

fn quoted(item: &impl ToString) -> String {
    toml::Value::String(item.to_string()).to_string()
}

fn list(items: &[impl ToString]) -> String {
    format!("[{}]", items.iter().map(quoted).collect::<Vec<_>>().join(", "))
}
