//! Repository methods with whole statements.

use lockstead::{Document, ErrorKind::Invalid, Result, query::Page, repository};
use serde::{Deserialize, Serialize};

use crate::{
    conformance::{Cases, assert_fails},
    named_async,
    world::World,
};

pub(in crate::conformance) const CASES: Cases =
    named_async![methods_project_aggregate_update_and_match];

#[derive(Debug, PartialEq, Serialize, Deserialize, Document)]
#[document(collection = "files", type = "File")]
struct File {
    #[document(key)]
    name: String,
    owner: String,
    size: u64,
    tags: Vec<String>,
}

#[derive(Debug, PartialEq, Deserialize)]
struct Usage {
    owner: String,
    bytes: u64,
}

#[repository(File)]
trait Files {
    #[query("SELECT SUM(size) FROM files WHERE owner = $owner")]
    async fn used_by(&self, owner: &str) -> Result<Option<u64>>;
    #[query("SELECT SUM(size) FROM files WHERE owner = $owner")]
    async fn surely_used_by(&self, owner: &str) -> Result<u64>;
    #[query("SELECT owner, SUM(size) AS bytes FROM files GROUP BY owner ORDER BY bytes DESC")]
    async fn usage(&self, size: usize, cursor: Option<&str>) -> Result<Page<Usage>>;
    #[query("SELECT name FROM files UNNEST tags AS tag WHERE tag = $1")]
    async fn names_tagged(&self, tag: &str) -> Result<Vec<String>>;
    #[query("SELECT * FROM files USE KEYS $1")]
    async fn named(&self, names: &[&str]) -> Result<Vec<File>>;
    #[query("UPDATE files SET owner = $to WHERE owner = $from")]
    async fn hand_over(&self, from: &str, to: &str) -> Result<u64>;
    #[query("DELETE FROM files WHERE size < $1 RETURNING name")]
    async fn delete_smaller(&self, size: u64) -> Result<Vec<String>>;
    async fn count_by_name_matches(&self, pattern: &str) -> Result<u64>;
    async fn count_by_owner_matches_ignore_case(&self, pattern: &str) -> Result<u64>;
}

async fn methods_project_aggregate_update_and_match(world: &World) {
    let files = world.client().await.service.repository::<File>().await.unwrap();
    let file = |name: &str, owner: &str, size| File {
        name: name.into(),
        owner: owner.into(),
        size,
        tags: vec![owner.into()],
    };
    for one in [file("a.txt", "ada", 1), file("b.txt", "ada", 2), file("c.png", "bo", 9)] {
        files.insert(&one).await.unwrap();
    }
    assert_eq!(files.used_by("ada").await.unwrap(), Some(3));
    assert_eq!(files.used_by("cy").await.unwrap(), None);
    assert_fails(files.surely_used_by("cy").await, Invalid, "return an Option");
    let first = files.usage(1, None).await.unwrap();
    assert_eq!(first.rows, [Usage { owner: "bo".into(), bytes: 9 }]);
    let last = Page { rows: vec![Usage { owner: "ada".into(), bytes: 3 }], next: None };
    assert_eq!(files.usage(1, first.next.as_deref()).await.unwrap(), last);
    assert_eq!(files.names_tagged("ada").await.unwrap(), ["a.txt", "b.txt"]);
    assert_eq!(files.named(&["c.png", "d"]).await.unwrap(), [file("c.png", "bo", 9)]);
    assert_eq!(files.count_by_name_matches(r"\w\.txt|c").await.unwrap(), 2);
    assert_eq!(files.count_by_owner_matches_ignore_case("B.").await.unwrap(), 1);
    assert_fails(files.count_by_name_matches("(").await, Invalid, "regular expression");

    assert_eq!(files.hand_over("ada", "bo").await.unwrap(), 2);
    assert_eq!(files.delete_smaller(2).await.unwrap(), ["a.txt"]);
    assert_eq!(files.surely_used_by("bo").await.unwrap(), 11);
}
