package io.lockstead;

import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.MethodType;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;

/** Lockstead's Java threads. All are daemons, so that an open store lets the JVM exit. */
final class Threads {
  /** Completes futures and runs callbacks, which may block without holding up any other. */
  static final Executor CALLBACKS =
      Executors.newCachedThreadPool(work -> daemon("lockstead-callback", work));

  private static final MethodHandle IS_VIRTUAL = findIsVirtual();

  private Threads() {}

  static Thread daemon(String name, Runnable work) {
    Thread thread = new Thread(work, name);
    thread.setDaemon(true);
    return thread;
  }

  static boolean isVirtual() {
    try {
      return IS_VIRTUAL != null && (boolean) IS_VIRTUAL.invokeExact(Thread.currentThread());
    } catch (Throwable impossible) {
      throw new IllegalStateException(impossible);
    }
  }

  /** Java 17 has no virtual threads. */
  private static MethodHandle findIsVirtual() {
    try {
      return MethodHandles.publicLookup()
          .findVirtual(Thread.class, "isVirtual", MethodType.methodType(boolean.class));
    } catch (ReflectiveOperationException tooOld) {
      return null;
    }
  }
}
