//! Letting many callers who have the same question for a server share its answer.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Mutex},
    time::Instant,
};

use crate::locked;

/// Past this many questions, those that nobody is asking are forgotten.
const MAX_IDLE: usize = 1024;

/// The last answer, and when the look for it began.
type Latest<T> = tokio::sync::Mutex<Option<(Instant, T)>>;

/// Has at most one look under way for each question.
pub struct SharedLooks<Q, T>(Mutex<HashMap<Q, Arc<Latest<T>>>>);

impl<Q, T> Default for SharedLooks<Q, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<Q: Eq + Hash, T: Clone> SharedLooks<Q, T> {
    /// The result of a look that began after this call did, and so missed no acknowledged write.
    pub async fn share<E>(
        &self,
        question: Q,
        look: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let asked = Instant::now();
        let latest = {
            let mut questions = locked(&self.0);
            if questions.len() > MAX_IDLE {
                questions.retain(|_, latest| Arc::strong_count(latest) > 1);
            }
            Arc::clone(questions.entry(question).or_default())
        };
        let mut latest = latest.lock().await;
        if let Some((_, answer)) = latest.as_ref().filter(|(began, _)| *began > asked) {
            return Ok(answer.clone());
        }
        let began = Instant::now();
        let answer = look.await?;
        *latest = Some((began, answer.clone()));
        Ok(answer)
    }
}
