//! A service's confined user. It lives in the service's own database, and has `readWrite` on the
//! database of each environment.

use bson::{Bson, Document, doc};
use lockstead_core::{
    Error, ErrorKind, Namespace, Result,
    seam::{Password, UserState},
};

use crate::{MongoBackend, error};

impl MongoBackend {
    fn role(&self, namespace: &Namespace) -> Document {
        doc! { "role": "readWrite", "db": self.database(namespace).name() }
    }

    pub(crate) async fn user_state(&self, namespace: &Namespace) -> Result<UserState> {
        let name = namespace.service.as_str();
        let home = self.link.client().database(name);
        let reply = self.manage(&home, doc! { "usersInfo": name }).await?;
        let reply = reply.map_err(|failure| self.refusal(namespace, failure))?;
        let user = reply.get_array("users").ok().and_then(|users| users.first()?.as_document());
        let Some(user) = user else { return Ok(UserState::Absent) };
        let role = Bson::from(self.role(namespace));
        let has_access = user.get_array("roles").is_ok_and(|roles| roles.contains(&role));
        Ok(if has_access { UserState::Ready } else { UserState::WithoutAccess })
    }

    pub(crate) async fn create_or_extend_user(
        &self,
        namespace: &Namespace,
        password: &Password,
    ) -> Result<()> {
        let name = namespace.service.as_str();
        let home = self.link.client().database(name);
        let roles = vec![self.role(namespace)];
        let majority = doc! { "w": "majority" };
        let create = doc! { "createUser": name, "pwd": password.expose(), "roles": &roles, "writeConcern": &majority };
        let reply = match self.manage(&home, create).await? {
            Err(e) if error::code(&e) == Some(error::USER_EXISTS) => {
                let extend =
                    doc! { "grantRolesToUser": name, "roles": roles, "writeConcern": majority };
                self.manage(&home, extend).await?
            }
            reply => reply,
        };
        reply.map(drop).map_err(|failure| self.refusal(namespace, failure))
    }

    fn refusal(&self, namespace: &Namespace, failure: mongodb::error::Error) -> Error {
        if error::code(&failure) != Some(error::ATLAS) {
            return error::of_read(failure);
        }
        let database = self.database(namespace);
        let advice = format!("create one there with `readWrite` on `{}`", database.name());
        Error::new(
            ErrorKind::Denied,
            format!("MongoDB: Atlas keeps its users itself; {advice}, and remove `password_env`"),
        )
    }
}
