//! What a collection is declared to be.

use std::collections::BTreeSet;

use lockstead_core::{
    Body, CollectionName, Error, FieldPath, IndexField, IndexShape, IndexSpec, Result,
    query::{Expr, field},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A declared collection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CollectionSpec {
    /// The name that code and queries use.
    pub name: CollectionName,
    /// The physical collection that holds it, which is `name` unless types share one.
    pub source: CollectionName,
    /// What marks this type's documents in a shared physical collection.
    pub tag: Option<TypeTag>,
    /// Its indexes.
    pub indexes: Vec<IndexSpec>,
    /// The fields that other services may see, with everything beneath them.
    pub public: Vec<FieldPath>,
    /// Whether every writer takes a document's lock first.
    pub lockable: bool,
}

/// A collection that this process needs.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Wanted {
    pub spec: CollectionSpec,
    /// With none, it may be declared elsewhere, and only its existence is this process's business.
    pub declarers: Declarers,
}

impl Wanted {
    pub(super) fn with(&self, other: &Self) -> Option<Self> {
        let spec = self.spec.merged(&other.spec).ok()?;
        Some(Self { spec, declarers: self.declarers.and(other.declarers) })
    }
}

/// Where a process has its declaration of a collection from. With none, it only uses the collection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Declarers {
    pub manifest: bool,
    pub code: bool,
    /// A declaration that is kept in the store, such as one that was made over HTTP.
    pub shared: bool,
}

impl Declarers {
    pub(crate) const NONE: Self = Self { manifest: false, code: false, shared: false };
    pub(crate) const MANIFEST: Self = Self { manifest: true, ..Self::NONE };
    pub(crate) const CODE: Self = Self { code: true, ..Self::NONE };
    pub(crate) const SHARED: Self = Self { shared: true, ..Self::NONE };

    pub(crate) fn any(self) -> bool {
        self != Self::NONE
    }

    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            manifest: self.manifest || other.manifest,
            code: self.code || other.code,
            shared: self.shared || other.shared,
        }
    }

    pub(crate) fn includes(self, other: Self) -> bool {
        self.and(other) == self
    }
}

/// A top-level field that says which type a document is, such as Spring Data's `_class`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
pub struct TypeTag {
    /// The field's name.
    pub field: String,
    /// The value that writes add.
    pub value: String,
    /// Other values that mean this type.
    #[serde(default)]
    pub aliases: Vec<String>,
    /// Whether documents without the field are of this type.
    #[serde(default)]
    pub untagged: bool,
}

impl TypeTag {
    pub(super) fn values(&self) -> impl Iterator<Item = &String> {
        [&self.value].into_iter().chain(&self.aliases)
    }

    pub(crate) fn admits(&self, tag: Option<&Value>) -> bool {
        tag.map_or(self.untagged, |tag| self.values().any(|own| tag == own))
    }

    /// The same rule as a query's condition.
    pub(crate) fn condition(&self) -> Expr {
        let values: Vec<_> = self.values().cloned().collect();
        let tagged = field(&self.field).is_in(values);
        if self.untagged { tagged.or(field(&self.field).is_missing()) } else { tagged }
    }

    fn index_field(&self) -> Result<IndexField> {
        match self.field.parse()? {
            IndexField::Value(path) if path.names().len() == 1 => Ok(IndexField::Value(path)),
            _ => Err(Error::invalid(format!(
                "the type tag `{}` must be a top-level field",
                self.field
            ))),
        }
    }
}

impl CollectionSpec {
    /// A collection with no indexes and no public fields.
    pub fn new(name: CollectionName) -> Self {
        Self {
            source: name.clone(),
            name,
            tag: None,
            indexes: Vec::new(),
            public: Vec::new(),
            lockable: false,
        }
    }

    /// Adds an index on fields such as `style`, `brewery.city` or `tags[]`.
    pub fn index(self, name: &str, fields: &[&str]) -> Result<Self> {
        self.with_index(name, fields, false)
    }

    /// Adds an index that allows each combination of values once.
    pub fn unique_index(self, name: &str, fields: &[&str]) -> Result<Self> {
        self.with_index(name, fields, true)
    }

    fn with_index(mut self, name: &str, fields: &[&str], unique: bool) -> Result<Self> {
        let fields =
            fields.iter().copied().map(IndexField::from_declaration).collect::<Result<_>>()?;
        self.indexes
            .push(IndexSpec { name: name.parse()?, shape: IndexShape::new(fields, unique)? });
        Ok(self)
    }

    /// Refuses a declaration that contradicts itself.
    pub(crate) fn check(&self) -> Result<()> {
        let mut names = BTreeSet::new();
        if let Some(twice) = self.indexes.iter().find(|index| !names.insert(&index.name)) {
            return Err(Error::invalid(format!(
                "`{}` has two indexes named `{}`",
                self.name, twice.name
            )));
        }
        self.tag.as_ref().map(TypeTag::index_field).transpose()?;
        self.physical_indexes(false).map(drop)
    }

    /// The indexes as the store has them: led by the type tag, so that each covers one type.
    /// If `narrow`, they leave other types out.
    pub(crate) fn physical_indexes(&self, narrow: bool) -> Result<Vec<IndexSpec>> {
        let tag = self.tag.as_ref().map(TypeTag::index_field).transpose()?;
        let physical = |IndexSpec { name, shape }: &IndexSpec| {
            // Taken from a store, it may have a tag already.
            if !shape.unique_among.is_empty() {
                return Ok(IndexSpec { name: name.clone(), shape: shape.clone() });
            }
            let own = shape.fields.iter().filter(|field| Some(*field) != tag.as_ref());
            let fields = tag.iter().chain(own).cloned().collect();
            let mut shape = IndexShape::new(fields, shape.unique)?;
            if let Some(tag) =
                self.tag.as_ref().filter(|tag| shape.unique || narrow && !tag.untagged)
            {
                // MongoDB has no index that covers only the documents without a field.
                if shape.unique && (tag.untagged || shape.fields.len() < 2) {
                    return Err(Error::invalid(format!(
                        "the unique index `{name}` needs a field besides the type tag, and cannot cover `untagged` documents"
                    )));
                }
                shape.unique_among =
                    tag.values().cloned().collect::<BTreeSet<_>>().into_iter().collect();
            }
            Ok(IndexSpec { name: name.clone(), shape })
        };
        self.indexes.iter().map(physical).collect()
    }

    /// Both declarations at once. What one leaves out, the other may say.
    pub(crate) fn merged(&self, other: &Self) -> Result<Self> {
        let differ = |what: &str| {
            Error::invalid(format!("two declarations of `{}` disagree about {what}", self.name))
        };
        let mut merged = self.clone();
        merged.lockable |= other.lockable;
        if other.source != other.name {
            if self.source != self.name && self.source != other.source {
                return Err(differ("its source"));
            }
            merged.source = other.source.clone();
        }
        if let Some(tag) = &other.tag
            && merged.tag.get_or_insert_with(|| tag.clone()) != tag
        {
            return Err(differ("its type tag"));
        }
        let covers = |a: &Self, b: &Self| b.public.iter().all(|path| a.public.contains(path));
        if self.public.is_empty() {
            merged.public.clone_from(&other.public);
        } else if !(other.public.is_empty() || covers(self, other) && covers(other, self)) {
            return Err(differ("its public fields"));
        }
        for index in &other.indexes {
            if self.indexes.iter().any(|own| own.name == index.name && own.shape != index.shape) {
                return Err(differ(&format!("the index `{}`", index.name)));
            }
            if self.indexes.iter().all(|own| own.shape != index.shape) {
                merged.indexes.push(index.clone());
            }
        }
        Ok(merged)
    }

    /// Whether a document of the physical collection belongs to this one.
    pub(crate) fn owns(&self, body: &Body) -> Result<bool> {
        self.tag.as_ref().map_or(Ok(true), |tag| Ok(tag.admits(body.json()?.get(&tag.field))))
    }

    /// A document with this collection's tag added.
    pub(crate) fn tagged(&self, mut document: Value) -> Result<Value> {
        if let (Some(tag), Some(fields)) = (&self.tag, document.as_object_mut()) {
            let found = fields.entry(&tag.field).or_insert_with(|| tag.value.as_str().into());
            if !tag.admits(Some(found)) {
                let field = &tag.field;
                let name = &self.name;
                return Err(Error::invalid(format!(
                    "the document's `{field}` is {found}, which is not the type of `{name}`"
                )));
            }
        }
        Ok(document)
    }
}
