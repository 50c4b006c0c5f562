//! The stored field names of a struct. A macro sees only one struct, so paths into nested ones are
//! checked here, by constant evaluation.

use std::marker::PhantomData;

use super::types::{Class, Classified, Type};

/// A struct whose stored field names are known. [Derive](macro@crate::Fields) it.
pub trait Fields {
    #[doc(hidden)]
    const SHAPE: &'static Shape;
}

/// The fields of one struct.
pub struct Shape {
    /// The struct's name, for errors.
    pub name: &'static str,
    /// Its own fields.
    pub fields: &'static [Field],
    /// The shape, if it is known, of each field that serde flattens into it.
    pub flattened: &'static [Option<&'static Shape>],
}

impl std::fmt::Debug for Shape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Shape").finish_non_exhaustive()
    }
}

/// One stored field.
pub struct Field {
    /// The name that it is written under.
    pub name: &'static str,
    /// Its name in Rust.
    pub rust_name: &'static str,
    /// What it is stored as.
    pub stored_as: Type,
    /// Other names that it is read from.
    pub aliases: &'static [&'static str],
    /// The shape of its value or its elements, if that is known.
    pub shape: Option<&'static Shape>,
}

impl std::fmt::Debug for Field {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Field").finish_non_exhaustive()
    }
}

/// `Probe::<T>::SHAPE` is the shape of `T` if it has one, since an inherent constant wins over
/// [`Opaque`]'s.
#[derive(Debug)]
pub struct Probe<T: ?Sized>(PhantomData<T>);

impl<T: Fields> Probe<T> {
    /// The shape of `T`.
    pub const SHAPE: Option<&'static Shape> = Some(T::SHAPE);
}

impl<T: Classified + ?Sized> Probe<T> {
    /// What `T` is stored as.
    pub const TYPE: Type = T::TYPE;
}

/// The fallback of [`Probe`].
pub trait Opaque {
    /// No shape.
    const SHAPE: Option<&'static Shape> = None;

    /// No known class.
    const TYPE: Type = Type::of(Class::Other);
}

impl<T: ?Sized> Opaque for Probe<T> {}

impl Shape {
    /// Why `path` leads nowhere, unless it leads to a field or into a type of unknown shape.
    pub const fn fault(&self, path: &[&str]) -> Option<ConstText> {
        let [name, rest @ ..] = path else { return None };
        match self.field(name) {
            Some(Field { shape: Some(shape), .. }) => shape.fault(rest),
            Some(_) => None,
            None if self.is_open() => None,
            None => {
                let message =
                    ConstText::EMPTY.then("`").then(self.name).then("` stores no field `");
                let message = message.then(name).then("`");
                Some(match self.nearest(name) {
                    (usize::MAX, _) => message,
                    (_, nearest) => message.then("; did you mean `").then(nearest).then("`?"),
                })
            }
        }
    }

    /// What the field at `path` is stored as, so far as shapes are known.
    pub const fn type_at(&self, path: &[&str]) -> Type {
        let [name, rest @ ..] = path else { return Type::ANY };
        match self.field(name) {
            Some(field) if rest.is_empty() => field.stored_as,
            Some(Field { shape: Some(shape), .. }) => shape.type_at(rest),
            _ => Type::ANY,
        }
    }

    /// The first field, flattened ones included, that passes a test.
    pub(super) fn find(&self, is_it: &impl Fn(&Field) -> bool) -> Option<&'static Field> {
        let flattened = || self.flattened.iter().flatten().find_map(|shape| shape.find(is_it));
        self.fields.iter().find(|field| is_it(field)).or_else(flattened)
    }

    pub(super) const fn field(&self, name: &str) -> Option<&'static Field> {
        let mut fields = self.fields;
        let mut flattened = self.flattened;
        while let [field, rest @ ..] = fields {
            if is_same(field.name.as_bytes(), name.as_bytes()) {
                return Some(field);
            }
            fields = rest;
        }
        while let [shape, rest @ ..] = flattened {
            if let Some(shape) = shape
                && let Some(field) = shape.field(name)
            {
                return Some(field);
            }
            flattened = rest;
        }
        None
    }

    /// Whether it may have fields that it cannot list.
    const fn is_open(&self) -> bool {
        let mut flattened = self.flattened;
        while let [shape, rest @ ..] = flattened {
            if !matches!(shape, Some(shape) if !shape.is_open()) {
                return true;
            }
            flattened = rest;
        }
        false
    }

    const fn nearest(&self, name: &str) -> (usize, &'static str) {
        let mut fields = self.fields;
        let mut flattened = self.flattened;
        let mut best = (usize::MAX, "");
        while let [field, rest @ ..] = fields {
            let own = (distance(field.name.as_bytes(), name.as_bytes()), field.name);
            best = if own.0 < best.0 { own } else { best };
            fields = rest;
        }
        while let [Some(shape), rest @ ..] = flattened {
            let inner = shape.nearest(name);
            best = if inner.0 < best.0 { inner } else { best };
            flattened = rest;
        }
        best
    }
}

const fn is_same(mut a: &[u8], mut b: &[u8]) -> bool {
    while let ([x, a_rest @ ..], [y, b_rest @ ..]) = (a, b)
        && *x == *y
    {
        a = a_rest;
        b = b_rest;
    }
    a.is_empty() && b.is_empty()
}

/// The edit distance, as far as `b` is compared. `strsim` cannot run in a constant.
const fn distance(a: &[u8], b: &[u8]) -> usize {
    const COMPARED: usize = 64;
    const fn least(a: usize, b: usize) -> usize {
        if a < b { a } else { b }
    }
    let mut row = [0; COMPARED + 1];
    let width = least(b.len(), COMPARED);
    let mut i = 0;
    while i <= a.len() {
        let mut diagonal = 0;
        let mut j = 0;
        while j <= width {
            let cost = if i == 0 || j == 0 {
                i + j
            } else {
                least(diagonal + (a[i - 1] != b[j - 1]) as usize, least(row[j], row[j - 1]) + 1)
            };
            diagonal = row[j];
            row[j] = cost;
            j += 1;
        }
        i += 1;
    }
    row[width]
}

/// Text that is put together in a constant.
#[derive(Debug)]
pub struct ConstText {
    bytes: [u8; 512],
    length: usize,
}

impl ConstText {
    const EMPTY: Self = Self { bytes: [0; 512], length: 0 };

    /// Appends `text` if it fits.
    const fn then(mut self, text: &str) -> Self {
        let (_, free) = self.bytes.split_at_mut(self.length);
        if let Some((place, _)) = free.split_at_mut_checked(text.len()) {
            place.copy_from_slice(text.as_bytes());
            self.length += text.len();
        }
        self
    }

    /// The text.
    pub const fn as_str(&self) -> &str {
        match str::from_utf8(self.bytes.split_at(self.length).0) {
            Ok(text) => text,
            Err(_) => "",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn field(name: &'static str, shape: Option<&'static Shape>) -> Field {
        Field { name, rust_name: name, stored_as: Type::ANY, aliases: &[], shape }
    }

    const PLACE: Shape =
        Shape { name: "Place", fields: &[field("zip", None), field("city", None)], flattened: &[] };

    #[test]
    fn a_path_is_followed_as_far_as_shapes_are_known() {
        const BEER: Shape = Shape {
            name: "Beer",
            fields: &[field("brewery", Some(&PLACE)), field("extra", None)],
            flattened: &[Some(&PLACE)],
        };
        let fault = |path: &[&str]| BEER.fault(path).map(|message| message.as_str().to_owned());
        for path in [&["brewery", "city"][..], &["extra", "anything"], &["zip"]] {
            assert_eq!(fault(path), None);
        }
        let nested = "`Place` stores no field `citty`; did you mean `city`?";
        assert_eq!(fault(&["brewery", "citty"]).unwrap(), nested);
        assert_eq!(fault(&["zap"]).unwrap(), "`Beer` stores no field `zap`; did you mean `zip`?");
        assert!(Shape { flattened: &[None], ..BEER }.fault(&["zap"]).is_none());
    }
}
