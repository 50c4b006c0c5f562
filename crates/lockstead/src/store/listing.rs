//! Finding out which services a store has.

use lockstead_core::{Environment, Error, ErrorKind, Result, ServiceName};

use super::Store;
use crate::{
    service::Service,
    storage::{location_table, unnameable_database_comment},
};

impl Store {
    /// The services that are declared or have anything stored, by name.
    pub async fn services(&self) -> Result<Vec<Service>> {
        let names = self.services_in(self.environment()).await?;
        names.iter().map(|name| self.service(name.as_str())).collect()
    }

    /// The names of those [services](Self::services), for any environment.
    pub async fn services_in(&self, environment: &Environment) -> Result<Vec<ServiceName>> {
        let mut names = self.undeclared_services(environment).await?;
        names.extend(self.manifest().iter().flat_map(|manifest| manifest.services.keys().cloned()));
        names.sort();
        names.dedup();
        Ok(names)
    }

    /// The services that have anything stored in an environment, and that the manifest lacks.
    pub(crate) async fn undeclared_services(
        &self,
        environment: &Environment,
    ) -> Result<Vec<ServiceName>> {
        let mut names = self.0.home.backend.manage(|b| b.services(environment)).await?;
        let is_declared = |name: &ServiceName| {
            let mut declared = self.manifest().into_iter().flat_map(|manifest| &manifest.services);
            declared.any(|(own, spec)| own == name || spec.database(own) == *name)
        };
        names.retain(|name| {
            *name != self.0.home.budget.control
                && *name != ServiceName::control()
                && !is_declared(name)
        });
        Ok(names)
    }

    /// The services that the manifest lacks and that have nothing in `main`, only other
    /// environments. That is how a branch's new service looks until it is merged.
    pub async fn branch_only_services(&self) -> Result<Vec<ServiceName>> {
        let main = Environment::default();
        let mut found = Vec::new();
        for name in self.undeclared_services(&main).await? {
            let service = self.inspect(&name, &main);
            let is_branch_only = async {
                Ok::<_, Error>(
                    !service.environments().await?.is_empty()
                        && service.storage().is_bare().await?,
                )
            };
            match is_branch_only.await {
                Err(error) if error.kind() == ErrorKind::Denied => {}
                is_branch_only => found.extend(is_branch_only?.then_some(name)),
            }
        }
        Ok(found)
    }

    /// The databases that [`services`](Self::services) leaves out, because no service can have
    /// their names.
    pub async fn unnameable_databases(&self) -> Result<Vec<String>> {
        self.0.home.backend.manage(|b| b.unnameable_databases(&self.0.settings.environment)).await
    }

    /// A manifest that declares every collection and index in the store, so that applying it changes
    /// nothing. Whatever cannot be declared is named in a comment, which has a line of its own.
    pub async fn draft_manifest(&self) -> Result<String> {
        let databases = self.unnameable_databases().await?;
        let mut text: String =
            databases.iter().map(|name| unnameable_database_comment(name)).collect();
        for service in self.services().await? {
            service.storage().draft(&mut text).await?;
        }
        for (name, location) in self.0.home.backend.manage(|b| b.name_other_locations()).await? {
            text += &location_table(&name, &location);
            self.service(name.as_str())?.storage().draft(&mut text).await?;
        }
        Ok(text.trim_start().to_owned())
    }
}
