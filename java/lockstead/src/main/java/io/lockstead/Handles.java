package io.lockstead;

import java.lang.ref.Cleaner;

/** Frees what the Rust library keeps for an object that nobody need close. */
final class Handles {
  private static final Cleaner CLEANER = Cleaner.create();

  private Handles() {}

  /** Frees a handle once its owner is unreachable. */
  static void forgetWith(Object owner, long handle) {
    CLEANER.register(owner, () -> forget(handle));
  }

  static void forget(long handle) {
    Calls.run(new Request("Forget").with("handle", handle));
  }
}
