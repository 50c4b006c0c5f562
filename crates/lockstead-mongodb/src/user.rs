//! A service's confined user. It lives in the service's own database, and has `readWrite` on the
//! database of each environment.

use bson::{Bson, Document, doc};
use lockstead_core::{
    Namespace, Result,
    seam::{Password, UserState},
};

use crate::{MongoBackend, error};

impl MongoBackend {
    fn role(&self, namespace: &Namespace) -> Document {
        doc! { "role": "readWrite", "db": self.database(namespace).name() }
    }

    pub(crate) async fn user_state(&self, namespace: &Namespace) -> Result<UserState> {
        let name = namespace.service.as_str();
        self.throttle.admit().await;
        let reply = self.client.database(name).run_command(doc! { "usersInfo": name }).await;
        let reply = reply.map_err(error::of_read)?;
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
        let (name, role) = (namespace.service.as_str(), self.role(namespace));
        let (home, majority) = (self.client.database(name), doc! { "w": "majority" });
        let create = doc! { "createUser": name, "pwd": password.expose(), "roles": [&role], "writeConcern": &majority };
        self.throttle.admit().await;
        let reply = match home.run_command(create).await {
            Err(e) if error::code(&e) == Some(error::USER_EXISTS) => {
                self.throttle.admit().await;
                home.run_command(
                    doc! { "grantRolesToUser": name, "roles": [role], "writeConcern": majority },
                )
                .await
            }
            reply => reply,
        };
        reply.map(drop).map_err(error::of_read)
    }
}
