//! Runs a simulated Couchbase cluster on loopback until it is killed. The first line of its output
//! is the store's URL, and the second the same cluster's URL with TLS.

use std::io::Write;

use lockstead_testkit::couchbase_sim::Simulator;

fn main() {
    let simulator = Simulator::start();
    // A reader may close the pipe after the first line.
    let _ = writeln!(std::io::stdout(), "{}\n{}", simulator.url(), simulator.secure_url());
    loop {
        std::thread::park();
    }
}
