//! Comparing the type of a query's argument with that of its field, by constant evaluation.

use std::{
    borrow::Cow,
    collections::{BTreeSet, HashSet, VecDeque},
    marker::PhantomData,
    num::NonZero,
    sync::Arc,
};

/// What a type is stored as, so far as that is known.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Class {
    /// It may be stored as anything, and is not checked.
    Any,
    /// A type of the user's own, or of another crate.
    Other,
    Text,
    Number,
    Boolean,
    Date,
    ObjectId,
}

impl Class {
    const fn may_be_text(self) -> bool {
        matches!(self, Self::Any | Self::Other | Self::Text)
    }
}

/// The class of a type or of its elements.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Type {
    pub class: Class,
    pub is_list: bool,
}

/// What an argument is to its field.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    /// A value of the field.
    Value,
    /// A list of such values.
    Values,
    /// An element of the field.
    Element,
    /// Text to look for in it.
    Pattern,
}

impl Type {
    /// A type that is not checked.
    pub const ANY: Self = Self::of(Class::Any);

    pub(super) const fn of(class: Class) -> Self {
        Self { class, is_list: false }
    }

    /// A list of this type.
    pub const fn list(self) -> Self {
        Self { is_list: true, ..self }
    }

    /// Whether an argument suits a field of this type. `is_same` says whether the two have the same
    /// type inside their options and lists, and decides where either's class is not known.
    pub const fn admits(self, argument: Self, role: Role, is_same: bool) -> bool {
        let wants_list = match role {
            Role::Pattern => {
                return !argument.is_list
                    && argument.class.may_be_text()
                    && self.class.may_be_text();
            }
            Role::Value => self.is_list,
            Role::Values => true,
            // It may be a list under another name.
            Role::Element if !self.is_list => return true,
            Role::Element => argument.is_list,
        };
        match (self.class, argument.class) {
            (Class::Any, _) | (_, Class::Any) => true,
            (Class::Other, _) | (_, Class::Other) => is_same && (argument.is_list || !wants_list),
            (field, given) => field as u8 == given as u8 && argument.is_list == wants_list,
        }
    }
}

/// A type whose class is known.
pub trait Classified {
    /// Its class.
    const TYPE: Type;
}

macro_rules! classify {
    ($class:ident: $($name:ty),*) => {
        $(impl Classified for $name {
            const TYPE: Type = Type::of(Class::$class);
        })*
    };
    ($type:expr; $($name:ty),*) => {
        $(impl<T: Classified> Classified for $name {
            const TYPE: Type = $type;
        })*
    };
}

classify!(Any: serde_json::Value, bson::Bson);
classify!(Text: str, &str, String, char, Box<str>, Arc<str>, Cow<'_, str>);
classify!(Number: i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize, f32, f64);
classify!(Number: NonZero<i8>, NonZero<i16>, NonZero<i32>, NonZero<i64>, NonZero<isize>);
classify!(Number: NonZero<u8>, NonZero<u16>, NonZero<u32>, NonZero<u64>, NonZero<usize>);
classify!(Number: bson::Decimal128, serde_json::Number);
classify!(Boolean: bool);
classify!(Date: bson::DateTime);
classify!(ObjectId: bson::oid::ObjectId);
// A macro sees through these by their spelling, but not through an alias of one.
classify!(T::TYPE; Option<T>);
classify!(T::TYPE.list(); [T], Vec<T>, VecDeque<T>, BTreeSet<T>, HashSet<T>);

/// A document whose field number `N` has the type `A`, or can be borrowed as one.
pub trait Holds<const N: usize, A: ?Sized> {}

/// `FieldProbe::<D, N, A>::IS_SAME` says whether `D` [holds](Holds) an `A` there; see
/// [`Probe`](super::shape::Probe).
pub struct FieldProbe<D, const N: usize, A: ?Sized>(PhantomData<(D, A)>);

impl<D, const N: usize, A: ?Sized> std::fmt::Debug for FieldProbe<D, N, A> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FieldProbe").finish_non_exhaustive()
    }
}

impl<D: Holds<N, A>, const N: usize, A: ?Sized> FieldProbe<D, N, A> {
    /// It does.
    pub const IS_SAME: bool = true;
}

/// The fallback of [`FieldProbe`].
pub trait Different {
    /// It does not.
    const IS_SAME: bool = false;
}

impl<D, const N: usize, A: ?Sized> Different for FieldProbe<D, N, A> {}

#[cfg(test)]
mod tests {
    use super::{Role::*, *};

    #[test]
    fn an_argument_has_its_fields_class_or_its_very_type() {
        let own = Type::of(Class::Other);
        let date = bson::DateTime::TYPE;
        for (field, argument, role, is_same, expected) in [
            (date, str::TYPE, Value, false, false),
            (date, date, Value, true, true),
            (f64::TYPE, u8::TYPE, Value, false, true),
            (own, i64::TYPE, Value, false, false),
            (own, own, Value, true, true),
            (own, own, Values, true, false),
            (own, Type::ANY, Value, false, true),
            (String::TYPE, <[&str]>::TYPE, Values, false, true),
            (String::TYPE, <[&str]>::TYPE, Value, false, false),
            (<Vec<String>>::TYPE, str::TYPE, Value, true, false),
            (<Vec<String>>::TYPE, str::TYPE, Element, true, true),
            (<Vec<String>>::TYPE, u8::TYPE, Element, false, false),
            (own, str::TYPE, Pattern, false, true),
            (String::TYPE, u8::TYPE, Pattern, false, false),
            (date, str::TYPE, Pattern, false, false),
            (<NonZero<u32>>::TYPE, u32::TYPE, Value, false, true),
        ] {
            assert_eq!(field.admits(argument, role, is_same), expected);
        }
    }
}
