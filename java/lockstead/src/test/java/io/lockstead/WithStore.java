package io.lockstead;

import java.nio.file.Path;
import java.util.concurrent.Callable;
import java.util.concurrent.FutureTask;
import java.util.function.BooleanSupplier;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.io.TempDir;

/** Two connections to one file, as two processes would have. */
abstract class WithStore {
  @TempDir Path folder;
  Store store;
  Store otherStore;
  Service service;
  Service rival;

  @BeforeEach
  void open() {
    store = Store.open(folder.resolve("store.db").toString());
    otherStore = Store.open(folder.resolve("store.db").toString());
    service = store.service("catalog");
    rival = otherStore.service("catalog");
  }

  @AfterEach
  void close() {
    store.close();
    otherStore.close();
  }

  /** The test's own timeout ends a wait in vain. */
  static void eventually(BooleanSupplier condition) throws InterruptedException {
    while (!condition.getAsBoolean()) {
      Thread.sleep(5);
    }
  }

  /** Work on a thread of its own. */
  static final class Started<T> extends FutureTask<T> {
    final Thread thread = new Thread(this);

    Started(Callable<T> work) {
      super(work);
      thread.start();
    }

    /** A thread is parked only once its call has gone on for a while. */
    Started<T> waiting() throws InterruptedException {
      eventually(() -> thread.getState() == Thread.State.WAITING);
      return this;
    }
  }
}
