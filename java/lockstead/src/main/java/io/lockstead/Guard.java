package io.lockstead;

/** A held lock. It renews itself until it is closed, which any thread may do. */
public final class Guard extends Lease implements AutoCloseable {
  /** Set before the guard is given out. */
  Runnable onClose = () -> {};

  private final String name;
  private final OpenLeases open;

  private Guard(Reply granted, String name, OpenLeases open) {
    super(granted);
    this.name = name;
    this.open = open;
  }

  static Guard of(Reply granted, String name, Service service) {
    OpenLeases open = service.store.openLeases;
    return open.add(new Guard(granted, name, open));
  }

  /**
   * Releases the lock, unless its owner has another guard for it. A second call does nothing.
   *
   * @throws LockLostException if it was no longer held; a later holder is never affected
   */
  @Override
  public void close() {
    Runnable once = onClose;
    onClose = () -> {};
    once.run();
    release(open);
  }

  @Override
  public String toString() {
    return "Guard(" + name + ", token " + token() + ")";
  }
}
