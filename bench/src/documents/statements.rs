//! Aggregates and `UPDATE`, against the store's own.

use anyhow::{Result, ensure};
use bson::doc;
use futures_util::TryStreamExt;
use lockstead::{Service, query::Parameters};
use rusqlite::Connection;

use super::data::{self, OWNERS, STORED};

/// The owners whose orders an update changes: a tenth of all.
const UPDATED_OWNERS: u64 = OWNERS / 10;

#[derive(Clone, Copy)]
pub enum Work {
    /// The sum of one owner's 500 totals.
    Sum,
    /// The sum of this field for each status, over all documents.
    Group(&'static str),
    /// A new field for 50,000 documents.
    Update,
}

/// Each case's name, work and target. `total` has 500 values, and `created` a new one in each document.
pub const CASES: [(&str, Work, f64); 4] = [
    ("aggregate.sum", Work::Sum, 0.5),
    ("aggregate.group", Work::Group("total"), 0.5),
    ("aggregate.group.unique", Work::Group("created"), 0.5),
    ("update", Work::Update, 0.3),
];

/// A store that runs statements.
pub trait Statements {
    /// Returns the total of all sums, or how many documents changed. `number` picks the owner, or
    /// is the value to set.
    async fn run(&self, work: Work, number: u32) -> Result<f64>;
}

impl Work {
    /// Runs it, and checks its answer.
    pub async fn checked(self, store: &impl Statements) -> Result<()> {
        let number = rand::random::<u32>() / 2;
        let answer = store.run(self, number).await?;
        let expected = match self {
            Self::Sum => (STORED / OWNERS) as f64 * data::total(number.into()),
            Self::Group("total") => (STORED / 500) as f64 * (0..500).map(data::total).sum::<f64>(),
            Self::Group(_) => (0..STORED).map(|number| f64::from(data::created(number))).sum(),
            Self::Update => (STORED / OWNERS * UPDATED_OWNERS) as f64,
        };
        ensure!(answer == expected, "the answer is {answer}, and not {expected}");
        Ok(())
    }
}

impl Statements for Service {
    async fn run(&self, work: Work, number: u32) -> Result<f64> {
        let parameters = Parameters::new().with("owner", data::owner(number.into()));
        let statement = match work {
            Work::Sum => "SELECT SUM(total) AS sum FROM orders WHERE owner = $owner".to_owned(),
            Work::Group(field) => {
                format!("SELECT status, SUM({field}) AS sum FROM orders GROUP BY status")
            }
            Work::Update => {
                let parameters =
                    Parameters::new().with("end", data::owner(UPDATED_OWNERS)).with("n", number);
                let update =
                    self.mutate("UPDATE orders SET batch = $n WHERE owner < $end", &parameters)?;
                return Ok(update.run().await?.changed as f64);
            }
        };
        let rows = self.query(&statement, &parameters)?.all().await?;
        Ok(rows.iter().filter_map(|row| row["sum"].as_f64()).sum())
    }
}

impl Statements for Connection {
    async fn run(&self, work: Work, number: u32) -> Result<f64> {
        Ok(match work {
            Work::Sum => self
                .prepare_cached("SELECT sum(body ->> '$.total') FROM orders WHERE body ->> '$.owner' = ?")?
                .query_one([data::owner(number.into())], |row| row.get(0))?,
            Work::Group(field) => self
                .prepare_cached(&format!("SELECT sum(body ->> '$.{field}'), body ->> '$.status' FROM orders GROUP BY 2"))?
                .query_map([], |row| row.get::<_, f64>(0))?
                .sum::<rusqlite::Result<f64>>()?,
            Work::Update => self.execute(
                "UPDATE orders SET body = json_set(body, '$.batch', ?) WHERE body ->> '$.owner' < ?",
                (number, data::owner(UPDATED_OWNERS)),
            )? as f64,
        })
    }
}

impl Statements for mongodb::Collection<bson::Document> {
    async fn run(&self, work: Work, number: u32) -> Result<f64> {
        let pipeline = match work {
            Work::Sum => vec![
                doc! { "$match": { "owner": data::owner(number.into()) } },
                doc! { "$group": { "_id": null, "sum": { "$sum": "$total" } } },
            ],
            Work::Group(field) => vec![
                doc! { "$group": { "_id": "$status", "sum": { "$sum": format!("${field}") } } },
            ],
            Work::Update => {
                let filter = doc! { "owner": { "$lt": data::owner(UPDATED_OWNERS) } };
                let update = doc! { "$set": { "batch": number.cast_signed() } };
                return Ok(self.update_many(filter, update).await?.modified_count as f64);
            }
        };
        let rows: Vec<_> = self.aggregate(pipeline).await?.try_collect().await?;
        let sum = |row: &bson::Document| {
            row.get_f64("sum").or_else(|_| row.get_i64("sum").map(|sum| sum as f64))
        };
        Ok(rows.iter().map(sum).sum::<Result<f64, _>>()?)
    }
}
