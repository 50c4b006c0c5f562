package io.lockstead;

/** A held lock. It renews itself until it is closed, which any thread may do. */
public final class Guard extends Lease implements AutoCloseable {
  private final String name;

  Guard(Reply granted, String name) {
    super(granted);
    this.name = name;
  }

  /**
   * Releases the lock, unless its owner has another guard for it. A second call does nothing.
   *
   * @throws LockLostException if it was no longer held; a later holder is never affected
   */
  @Override
  public void close() {
    release();
  }

  @Override
  public String toString() {
    return "Guard(" + name + ", token " + token() + ")";
  }
}
