//! Another service's public fields, read into a struct of the reader's own.

use lockstead_core::{CollectionName, Result, query::Query};
use serde::Serialize;

use super::{
    Document, Matches, codec,
    names::{Unknown, typed},
};
use crate::documents::query::PublicView;

impl PublicView {
    /// The key and public fields of one document. `T` names the collection and declares nothing.
    pub async fn get_typed<T: Document>(
        &self,
        key: &(impl Serialize + ?Sized),
    ) -> Result<Option<T>> {
        let document = self.get(T::COLLECTION, codec::key(key)?).await?;
        document.map(|document| codec::decode(&document.key, &document.body)).transpose()
    }

    /// The keys and public fields of the documents that `narrow` leaves of all in `T`'s collection.
    /// Refuses a query that names a field which is not public.
    pub async fn select_typed<T: Document>(
        &self,
        narrow: impl FnOnce(Query) -> Query,
    ) -> Result<Matches<T>> {
        let query = narrow(Query::from(T::COLLECTION.parse::<CollectionName>()?));
        self.select(typed::<T>(query, Unknown::Leave)?).await.map(Matches::new)
    }
}
