package io.lockstead;

import java.util.concurrent.atomic.AtomicLong;

/** Whoever may {@linkplain Lock#owner enter again} the locks that it holds, from any thread. */
public final class Owner {
  private static final AtomicLong LAST_ID = new AtomicLong();
  private static final ThreadLocal<Owner> OF_THREAD = ThreadLocal.withInitial(Owner::new);

  final long id = LAST_ID.incrementAndGet();

  /** An owner that holds nothing. */
  public Owner() {}

  /** The owner of the locks that this thread acquires without naming one. */
  public static Owner ofCurrentThread() {
    return OF_THREAD.get();
  }
}
