//! The documents. Each is a function of its number, so any answer can be checked.

use std::{
    fs::File,
    io::{BufWriter, Write},
    path::Path,
};

use anyhow::Result;
use rand::{RngExt, SeedableRng, distr::Alphanumeric, rngs::SmallRng};
use serde::{Deserialize, Serialize};

pub const STORED: u64 = 500_000;

/// The same at every size, so ten times the documents are ten times the matches.
pub const OWNERS: u64 = 1000;

pub const QUERY_LIMIT: u32 = 20;

/// Brings a document to about 500 bytes of JSON.
const NOTE_BYTES: usize = 290;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    pub owner: String,
    pub created: i32,
    pub status: String,
    pub total: f64,
    pub paid: bool,
    pub tags: Vec<String>,
    pub address: Address,
    pub note: String,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Address {
    street: String,
    city: String,
    postcode: String,
}

/// An order as a file or MongoDB holds it.
#[derive(Serialize)]
pub struct Keyed {
    #[serde(rename = "_id")]
    pub key: String,
    #[serde(flatten)]
    pub order: Order,
}

pub fn key(number: u64) -> String {
    format!("order-{number:010}")
}

pub fn owner(number: u64) -> String {
    format!("owner-{:04}", number % OWNERS)
}

/// Out of key order, and without ties, which stores may break differently.
pub fn created(number: u64) -> i32 {
    (number.wrapping_mul(2_654_435_761) % (1 << 31)) as i32
}

pub fn total(number: u64) -> f64 {
    (number % 500) as f64 + 0.25
}

pub fn keyed(number: u64) -> Keyed {
    let mut random = SmallRng::seed_from_u64(number);
    let mut text =
        |bytes| (&mut random).sample_iter(Alphanumeric).take(bytes).map(char::from).collect();
    let order = Order {
        owner: owner(number),
        created: created(number),
        status: ["open", "packed", "shipped"][(number % 3) as usize].into(),
        total: total(number),
        paid: number.is_multiple_of(2),
        tags: vec![text(6), text(6)],
        address: Address { street: text(16), city: text(10), postcode: text(6) },
        note: text(NOTE_BYTES),
    };
    Keyed { key: key(number), order }
}

/// What the query must return for the first owner, among the first `stored` documents.
pub fn first_page(stored: u64) -> Vec<Order> {
    let mut numbers: Vec<_> = (0..stored).step_by(OWNERS as usize).collect();
    numbers.sort_by_key(|number| created(*number));
    numbers.into_iter().take(QUERY_LIMIT as usize).map(|number| keyed(number).order).collect()
}

/// Writes the first `count` documents as JSON lines.
pub fn write_file(path: &Path, count: u64) -> Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    for number in 0..count {
        serde_json::to_writer(&mut file, &keyed(number))?;
        file.write_all(b"\n")?;
    }
    // Or the kernel would write it back during a timed run.
    Ok(file.into_inner()?.sync_all()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_document_is_about_500_bytes() {
        for number in [0, 1, STORED - 1] {
            let bytes = serde_json::to_vec(&keyed(number).order).unwrap().len();
            assert!((480..=520).contains(&bytes), "{bytes}");
        }
    }
}
