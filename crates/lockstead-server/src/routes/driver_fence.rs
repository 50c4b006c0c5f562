//! Fencing a transaction that the client runs through a MongoDB driver of its own.

use axum::Json;
use lockstead::{Value, bson::Uuid, lock::Fence};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::InService;
use crate::{
    access::Own,
    extract::Body,
    problem::{ApiResult, Problem},
};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct DriverSession {
    /// The fence of a lock, term or task.
    fence: String,
    /// The id of the driver's session, as a UUID or as 32 hexadecimal digits.
    session: String,
}

#[derive(Serialize, ToSchema)]
pub(super) struct FenceStatement {
    /// The database to run it on.
    database: String,
    /// Run it as the transaction's first statement, with its fields in this order.
    #[schema(value_type = Object)]
    command: Value,
    /// The code that the command fails with once the lock has passed on.
    refusal_code: i32,
}

/// Get the statement that fences a MongoDB transaction of the client's own. Ask again for each transaction.
#[utoipa::path(
    post, path = "/v1/{service}/driver-fence", tag = "locks", params(InService), request_body = DriverSession,
    responses((status = 200, description = "The statement", body = FenceStatement))
)]
pub(super) async fn driver_fence(
    Own(service): Own,
    Body(asked): Body<DriverSession>,
) -> ApiResult<Json<FenceStatement>> {
    let session = Uuid::parse_str(&asked.session).map_err(|_| {
        Problem::invalid("`session` is not a UUID; send the `id` of the session's id")
    })?;
    let fence = service.driver_fence(asked.fence.parse::<Fence>()?, session).await?;
    let lockstead::lock::DriverFence { database, command, refusal_code } = fence;
    Ok(Json(FenceStatement { database, command, refusal_code }))
}
