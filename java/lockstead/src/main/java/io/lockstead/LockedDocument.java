package io.lockstead;

/**
 * A document that other writers wait for until this is closed. It is for one thread at a time.
 *
 * @param <T> the class of its value
 */
public final class LockedDocument<T> implements AutoCloseable {
  private final Documents fenced;
  private final Guard guard;
  private Stored<T> stored;

  LockedDocument(Documents fenced, Guard guard, Stored<T> stored) {
    this.fenced = fenced;
    this.guard = guard;
    this.stored = stored;
  }

  /** The document, as read or last saved here. */
  public T value() {
    return stored.value();
  }

  /** The lock, to fence other writes with or to watch for its loss. */
  public Guard guard() {
    return guard;
  }

  /** {@linkplain Documents#save Saves} a new value under the lock's fence, and keeps the lock. */
  public void save(T value) {
    stored = fenced.save(stored, value);
  }

  /** Deletes the document under the lock's fence. */
  public void delete() {
    fenced.delete(stored.key(), stored.revision());
  }

  /** Lets other writers in; see {@link Guard#close}. */
  @Override
  public void close() {
    guard.close();
  }
}
