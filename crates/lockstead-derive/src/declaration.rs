//! What `#[document(…)]` declares, read and checked.

use lockstead_core::{CollectionName, FieldPath, IndexName, IndexShape, KEY_FIELD, suggestion};
use proc_macro2::Span;
use syn::{
    Attribute, DeriveInput, Error, Ident, LitStr, Result, Token, bracketed,
    ext::IdentExt,
    meta::ParseNestedMeta,
    parenthesized,
    parse::{Parse, ParseStream},
    punctuated::Punctuated,
    spanned::Spanned,
    token,
};

use crate::fields::{Field, Kind, Storage, Struct};

pub(crate) struct Declaration {
    pub structure: Struct,
    pub collection: CollectionName,
    /// The key's place among the fields.
    key: usize,
    pub source: Option<CollectionName>,
    pub tag: Option<Tag>,
    pub lockable: bool,
    pub indexes: Vec<Index>,
    pub public: Vec<Path>,
}

pub(crate) struct Tag {
    pub field: String,
    pub value: String,
    pub aliases: Vec<String>,
    pub untagged: bool,
}

pub(crate) struct Index {
    pub name: String,
    pub paths: Vec<Path>,
    pub unique: bool,
}

/// `brewery.city`, `tags[]` or `items[].sku`. A name that is no identifier goes in quotes.
pub(crate) struct Path {
    pub names: Vec<String>,
    /// The places of the names that `[]` follows.
    pub arrays: Vec<usize>,
    pub span: Span,
}

impl Parse for Path {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let mut path = Self { names: Vec::new(), arrays: Vec::new(), span: input.span() };
        loop {
            path.names.push(match input.parse::<Option<LitStr>>()? {
                Some(name) if name.value().contains(['.', '[']) => {
                    return Err(Error::new(
                        name.span(),
                        "write a path without quotes: a.b, tags[]",
                    ));
                }
                Some(name) => name.value(),
                None => Ident::parse_any(input)?.unraw().to_string(),
            });
            if input.peek(token::Bracket) {
                let inside;
                bracketed!(inside in input);
                if !inside.is_empty() {
                    return Err(inside.error("write `[]` for every element"));
                }
                path.arrays.push(path.names.len() - 1);
            }
            if input.parse::<Option<Token![.]>>()?.is_none() {
                return Ok(path);
            }
        }
    }
}

impl Path {
    /// As the manifest writes it.
    pub(crate) fn text(&self) -> String {
        let step = |(place, name): (usize, &String)| {
            format!("{name}{}", if self.arrays.contains(&place) { "[]" } else { "" })
        };
        self.names.iter().enumerate().map(step).collect::<Vec<_>>().join(".")
    }
}

impl Declaration {
    pub(crate) fn parse(input: &DeriveInput) -> Result<Self> {
        let structure = Struct::parse(input)?;
        let (key, marked) = marked_fields(&structure)?;
        let mut listed = Vec::new();
        let mut collection = None;
        let mut source = None;
        let mut tag = None;
        let mut lockable = false;
        let mut indexes = Vec::new();
        each_option(&input.attrs, |name, meta| {
            match name {
                "collection" => collection = Some(valid(&meta.value()?.parse()?)?),
                "source" => source = Some(valid(&meta.value()?.parse()?)?),
                "type" => tag = Some(Tag::parse(meta)?),
                "lockable" => lockable = true,
                "index" | "unique" => indexes.push(Index::parse(meta, name == "unique")?),
                "public" => {
                    let list;
                    parenthesized!(list in meta.input);
                    listed.extend(Punctuated::<Path, Token![,]>::parse_terminated(&list)?);
                }
                _ => {
                    return Err(unknown(
                        meta,
                        "collection source type lockable index unique public",
                    ));
                }
            }
            Ok(())
        })?;
        let collection = collection.ok_or_else(|| {
            Error::new(input.ident.span(), "name the collection: #[document(collection = \"…\")]")
        })?;
        let mut this = Self {
            structure,
            collection,
            key,
            source,
            tag,
            lockable,
            indexes: Vec::new(),
            public: Vec::new(),
        };
        this.check_tag()?;
        indexes.into_iter().try_for_each(|(index, span)| this.add_index(index, span))?;
        listed.iter().try_for_each(|path| this.check_unambiguous(path))?;
        marked.into_iter().chain(listed).try_for_each(|path| this.add_public(path))?;
        Ok(this)
    }

    /// A guess between two fields could publish the wrong one.
    fn check_unambiguous(&self, path: &Path) -> Result<()> {
        let first = &path.names[0];
        let named = self.structure.with(Storage::Named);
        if named.filter(|field| field.name() == *first || field.stored == *first).count() > 1 {
            let fault = format!(
                "`{first}` is one field's name in Rust and another's in the store; rename one"
            );
            return Err(Error::new(path.span, fault));
        }
        Ok(())
    }

    pub(crate) fn key(&self) -> &Field {
        &self.structure.fields[self.key]
    }

    /// Every path that an index or `public` names.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.indexes.iter().flat_map(|index| &index.paths).chain(&self.public)
    }

    /// The field that is stored as `name`. It is `None` for a type tag, and for what may be inside
    /// a flattened field, which only [`check_path`](crate::fields::check_path) can tell.
    pub(crate) fn stored_field(&self, name: &str, span: Span) -> Result<Option<&Field>> {
        let Struct { ident, fields, .. } = &self.structure;
        let named = || self.structure.with(Storage::Named);
        if let Some(field) = named().find(|field| field.stored == name) {
            return Ok(Some(field));
        }
        let advice = match fields.iter().find(|field| field.name() == name) {
            _ if self.is_tag(name) => return Ok(None),
            Some(Field { storage: Storage::Named, stored, .. }) => {
                format!("; did you mean `{stored}`, which serde renames it to?")
            }
            Some(Field { storage: Storage::Skipped, .. }) => ": serde skips it".to_owned(),
            Some(_) => ": serde flattens it, so name the fields inside it".to_owned(),
            None if self.structure.with(Storage::Flattened).count() > 0 => return Ok(None),
            None => suggestion(name, named().map(|field| field.stored.as_str())),
        };
        Err(Error::new(span, format!("`{ident}` stores no field `{name}`{advice}")))
    }

    pub(crate) fn is_key(&self, name: &str) -> bool {
        self.structure.fields.get(self.key).is_some_and(|key| key.stored == name)
    }

    pub(crate) fn is_tag(&self, name: &str) -> bool {
        let tags = self.tag.iter().map(|tag| &tag.field);
        tags.chain(&self.structure.serde_tag).any(|tag| tag == name)
    }

    /// Lets a path start with a field's name in Rust, and checks it as far as this struct can.
    fn resolve(&self, path: &mut Path) -> Result<()> {
        let named = || self.structure.with(Storage::Named);
        let first = &mut path.names[0];
        if let Some(field) = named().find(|field| field.name() == *first) {
            first.clone_from(&field.stored);
        }
        let kind = self.stored_field(first, path.span)?.map(|field| field.kind);
        let first = &path.names[0];
        let is_array = path.arrays.contains(&0);
        let fault = match kind {
            Some(Kind::Text) if is_array || path.names.len() > 1 => format!("`{first}` is text"),
            Some(Kind::Array) if !is_array && path.names.len() > 1 => {
                format!(
                    "`{first}` is an array: an index reaches into it as `{first}[]`, and it is public whole or not at all"
                )
            }
            _ => return Ok(()),
        };
        Err(Error::new(path.span, fault))
    }

    fn add_index(&mut self, mut index: Index, span: Span) -> Result<()> {
        let mut columns = Vec::new();
        for path in &mut index.paths {
            self.check_unambiguous(path)?;
            self.resolve(path)?;
            if path.names[0] == self.key().stored {
                return Err(Error::new(
                    path.span,
                    "the key is always indexed, and breaks every tie",
                ));
            }
            columns.push(path.text().parse().map_err(|e| Error::new(path.span, e))?);
        }
        IndexShape::new(columns, index.unique).map_err(|e| Error::new(span, e))?;
        if index.name.is_empty() {
            index.name = index.default_name();
        }
        if self.indexes.iter().any(|other| other.name == index.name) {
            let fault =
                format!("two indexes are named `{}`; give one a `name = \"…\"`", index.name);
            return Err(Error::new(span, fault));
        }
        self.indexes.push(index);
        Ok(())
    }

    fn add_public(&mut self, mut path: Path) -> Result<()> {
        self.resolve(&mut path)?;
        if !path.arrays.is_empty() {
            return Err(Error::new(path.span, "an array is public whole or not at all"));
        }
        if FieldPath::new(path.names.clone()).is_none() {
            return Err(Error::new(
                path.span,
                "a public field has no `.`, `[` or leading `$` in its name",
            ));
        }
        // The key is not in the body, and is always visible.
        if path.names[0] != self.key().stored && self.public.iter().all(|p| p.names != path.names) {
            self.public.push(path);
        }
        Ok(())
    }

    fn check_tag(&self) -> Result<()> {
        let Some(Tag { field, .. }) = &self.tag else { return Ok(()) };
        let has_field = self.structure.with(Storage::Named).any(|own| own.stored == *field);
        if self.structure.denies_unknown && !has_field {
            let fault =
                format!("serde's `deny_unknown_fields` would refuse the type tag `{field}`");
            return Err(Error::new(self.structure.ident.span(), fault));
        }
        Ok(())
    }
}

/// The key's place, and the fields that are marked public.
fn marked_fields(structure: &Struct) -> Result<(usize, Vec<Path>)> {
    let mut key = None;
    let mut public = Vec::new();
    for (place, field) in structure.fields.iter().enumerate() {
        let span = field.ident.span();
        each_option(&field.original.attrs, |name, meta| {
            match name {
                "key" if key.is_some() => return Err(meta.error("a document has one key")),
                "key" if !field.is_plain => {
                    return Err(meta.error(
                        "serde cannot skip, flatten or convert the key; give it a type of its own",
                    ));
                }
                "key" => key = Some(place),
                "public" => {
                    public.push(Path { names: vec![field.name()], arrays: Vec::new(), span })
                }
                _ => return Err(unknown(meta, "key public")),
            }
            Ok(())
        })?;
        if field.storage == Storage::Named && field.stored == KEY_FIELD && key != Some(place) {
            return Err(Error::new(span, "`_id` is the key; mark this field #[document(key)]"));
        }
    }
    let keyless = || Error::new(structure.ident.span(), "mark one field #[document(key)]");
    Ok((key.ok_or_else(keyless)?, public))
}

impl Tag {
    fn parse(meta: &ParseNestedMeta<'_>) -> Result<Self> {
        let text =
            |meta: &ParseNestedMeta<'_>| Ok::<_, Error>(meta.value()?.parse::<LitStr>()?.value());
        let field = "_class".to_owned();
        let value = String::new();
        let mut tag = Self { field, value, aliases: Vec::new(), untagged: false };
        if meta.input.peek(Token![=]) {
            tag.value = text(meta)?;
        } else {
            meta.parse_nested_meta(|meta| {
                match name_of(&meta).as_str() {
                    "value" => tag.value = text(&meta)?,
                    "field" => tag.field = text(&meta)?,
                    "untagged" => tag.untagged = true,
                    "aliases" => {
                        let list;
                        let value = meta.value()?;
                        bracketed!(list in value);
                        let aliases = Punctuated::<LitStr, Token![,]>::parse_terminated(&list)?;
                        tag.aliases.extend(aliases.iter().map(LitStr::value));
                    }
                    _ => return Err(unknown(&meta, "value field aliases untagged")),
                }
                Ok(())
            })?;
        }
        if tag.value.is_empty() {
            return Err(meta.error("a type tag needs `value = \"…\"`"));
        }
        if FieldPath::new(vec![tag.field.clone()]).is_none() {
            return Err(meta.error("a type tag is a top-level field"));
        }
        Ok(tag)
    }
}

impl Index {
    fn parse(meta: &ParseNestedMeta<'_>, unique: bool) -> Result<(Self, Span)> {
        let mut index = Self { name: String::new(), paths: Vec::new(), unique };
        let list;
        parenthesized!(list in meta.input);
        while !list.is_empty() {
            let path: Path = list.parse()?;
            if path.names == ["name"] && list.parse::<Option<Token![=]>>()?.is_some() {
                index.name = valid::<IndexName>(&list.parse()?)?.to_string();
            } else {
                index.paths.push(path);
            }
            if !list.is_empty() {
                list.parse::<Token![,]>()?;
            }
        }
        Ok((index, meta.path.span()))
    }

    /// Made of stored names only, so that renaming anything in Rust changes nothing in the store.
    fn default_name(&self) -> String {
        const MAX_CHARS: usize = 120;
        let paths: Vec<_> =
            self.paths.iter().map(|path| path.text().replace("[]", "_each")).collect();
        let name = format!("{}_{}", if self.unique { "unique" } else { "by" }, paths.join("_"));
        name.chars()
            .map(|c| if c.is_ascii_alphanumeric() { c } else { '_' })
            .take(MAX_CHARS)
            .collect()
    }
}

fn each_option(
    attributes: &[Attribute],
    mut visit: impl FnMut(&str, &ParseNestedMeta<'_>) -> Result<()>,
) -> Result<()> {
    let mut own = attributes.iter().filter(|attribute| attribute.path().is_ident("document"));
    own.try_for_each(|attribute| attribute.parse_nested_meta(|meta| visit(&name_of(&meta), &meta)))
}

fn name_of(meta: &ParseNestedMeta<'_>) -> String {
    meta.path.get_ident().map(ToString::to_string).unwrap_or_default()
}

fn unknown(meta: &ParseNestedMeta<'_>, known: &str) -> Error {
    let name = name_of(meta);
    meta.error(format!("unknown option `{name}`{}", suggestion(&name, known.split(' '))))
}

fn valid<T: std::str::FromStr<Err = lockstead_core::Error>>(text: &LitStr) -> Result<T> {
    text.value().parse().map_err(|e| Error::new(text.span(), e))
}
