package io.lockstead;

import java.util.List;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;

/**
 * The documents that a store's threads have locked by blocking calls. Those locks are not
 * reentrant.
 */
final class LockedPlaces {
  private record Held(Thread thread, String service, Object place) {}

  private final Set<Held> held = ConcurrentHashMap.newKeySet();

  /** Notes that this thread is about to lock some documents, and returns what undoes that. */
  Runnable enter(Service service, List<Object> places) {
    List<Held> wanted =
        places.stream().map(one -> new Held(Thread.currentThread(), service.name(), one)).toList();
    if (wanted.stream().anyMatch(held::contains)) {
      throw new InvalidException(
          "this thread has that document's lock, and would wait for itself; write under the lock"
              + " that it has");
    }
    held.addAll(wanted);
    return () -> wanted.forEach(held::remove);
  }
}
