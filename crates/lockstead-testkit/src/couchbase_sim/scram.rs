//! The server's side of SCRAM-SHA512.

use std::num::NonZeroU32;

use base64::{Engine, prelude::BASE64_STANDARD as BASE64};
use ring::{digest, hmac, pbkdf2};

const SALT: &[u8] = b"simulated salt";

/// Far fewer than a real server's, since tests log in thousands of times.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(16).unwrap();

pub(super) struct Exchange {
    pub user: String,
    pub challenge: String,
    first: String,
}

fn sign(key: &[u8], message: &str) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA512, key), message.as_bytes()).as_ref().to_vec()
}

impl Exchange {
    pub(super) fn begin(message: &str) -> Option<Self> {
        let first = message.strip_prefix("n,,")?;
        let (user, nonce) = first.strip_prefix("n=")?.split_once(",r=")?;
        let challenge = format!(
            "r={nonce}{:x},s={},i={ITERATIONS}",
            rand::random::<u64>(),
            BASE64.encode(SALT)
        );
        Some(Self { user: user.to_owned(), challenge, first: first.to_owned() })
    }

    /// The server's proof, if the client's is right.
    pub(super) fn finish(&self, message: &str, password: &str) -> Option<String> {
        let (last, proof) = message.rsplit_once(",p=")?;
        let mut salted = [0; 64];
        pbkdf2::derive(
            pbkdf2::PBKDF2_HMAC_SHA512,
            ITERATIONS,
            SALT,
            password.as_bytes(),
            &mut salted,
        );
        let transcript = format!("{},{},{last}", self.first, self.challenge);
        let key = sign(&salted, "Client Key");
        let signature = sign(digest::digest(&digest::SHA512, &key).as_ref(), &transcript);
        let expected: Vec<_> = key.iter().zip(signature).map(|(a, b)| a ^ b).collect();
        (BASE64.decode(proof).ok()? == expected).then(|| {
            format!("v={}", BASE64.encode(sign(&sign(&salted, "Server Key"), &transcript)))
        })
    }
}
