//! A fence for a transaction that the application runs through a driver of its own.

use bson::Uuid;
use lockstead_core::{Error, Result, seam::DriverFence};

use super::{Fence, FenceRecords};

impl FenceRecords {
    /// Arms the fence, since nothing tells this process when such a transaction has ended.
    pub(crate) async fn for_driver(&self, fence: &Fence, session: Uuid) -> Result<DriverFence> {
        self.check_namespace(std::slice::from_ref(fence))?;
        let key = self.arm(fence).await?;
        let namespace = &self.context.namespace;
        let prepared = self.context.backend.write(|b| b.driver_fence(namespace, &key, session));
        prepared.await.map_err(|error| match error.is_in_doubt() {
            true => Error::unavailable("the store did not answer; it is safe to retry"),
            false => error,
        })
    }
}
