//! Letting many callers who have the same question for a server share its answer.

use std::{collections::HashMap, hash::Hash, sync::Arc, time::Instant};

use parking_lot::Mutex;

use super::driven;

/// Past this many questions, those that nobody is asking are forgotten.
const MAX_IDLE: usize = 1024;

/// The last answer, and when the look for it began.
type Latest<T> = tokio::sync::Mutex<Option<(Instant, T)>>;

/// Has at most one look under way for each question.
pub struct SingleFlight<Q, T>(Mutex<HashMap<Q, Arc<Latest<T>>>>);

impl<Q, T> std::fmt::Debug for SingleFlight<Q, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SingleFlight").finish_non_exhaustive()
    }
}

impl<Q, T> Default for SingleFlight<Q, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<Q: Eq + Hash, T: Clone + Send + 'static> SingleFlight<Q, T> {
    /// The result of a look that began after this call did, and so missed no acknowledged write.
    pub async fn share<E: Send + 'static>(
        &self,
        question: Q,
        look: impl Future<Output = Result<T, E>> + Send + 'static,
    ) -> Result<T, E> {
        let asked = Instant::now();
        let latest = {
            let mut questions = self.0.lock();
            if questions.len() > MAX_IDLE {
                questions.retain(|_, latest| Arc::strong_count(latest) > 1);
            }
            Arc::clone(questions.entry(question).or_default())
        };
        driven(async move {
            let mut latest = latest.lock().await;
            if let Some((_, answer)) = latest.as_ref().filter(|(began, _)| *began > asked) {
                return Ok(answer.clone());
            }
            let began = Instant::now();
            let answer = look.await?;
            *latest = Some((began, answer.clone()));
            Ok(answer)
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use std::{
        sync::atomic::{AtomicUsize, Ordering::Relaxed},
        time::Duration,
    };

    use tokio::time::{sleep, timeout};

    use super::*;

    const LOOK: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn later_callers_share_a_fresh_look_even_if_the_first_is_no_longer_polled() {
        let looks = SingleFlight::default();
        let count = Arc::new(AtomicUsize::new(0));
        let ask = || {
            let count = Arc::clone(&count);
            looks.share((), async move {
                sleep(LOOK).await;
                Ok::<_, ()>(count.fetch_add(1, Relaxed))
            })
        };
        let mut parked = std::pin::pin!(ask());
        assert!(timeout(LOOK / 2, &mut parked).await.is_err());
        let later = timeout(2 * LOOK, async { tokio::join!(ask(), ask()) }).await;
        assert_eq!((later, parked.await), (Ok((Ok(1), Ok(1))), Ok(0)));
    }
}
