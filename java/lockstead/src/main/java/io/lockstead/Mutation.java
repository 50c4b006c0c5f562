package io.lockstead;

import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.function.Consumer;

/**
 * An {@code UPDATE} or a {@code DELETE} that is ready to run. Each method runs it afresh.
 *
 * <p>Each document changes atomically, only if it still matches, and at most once. The statement as
 * a whole is not atomic: if it fails or is interrupted, the exception says how many it had changed.
 */
public final class Mutation {
  private final Statement statement;
  private final Consumer<Progress> listener;

  Mutation(Statement statement, Consumer<Progress> listener) {
    this.statement = statement;
    this.listener = listener;
  }

  /** The same statement with a value for {@code $name}. Pass users' text only as such values. */
  public Mutation bind(String name, Object value) {
    return new Mutation(statement.bind(name, value), listener);
  }

  /** The same statement, which stops with {@link LockLostException} once the lock has passed on. */
  public Mutation fenced(Lease lease) {
    return fenced(lease.fence());
  }

  /** The same with a fence, which may have come from another process. */
  public Mutation fenced(Fence fence) {
    return new Mutation(statement.fenced(fence), listener);
  }

  /** The same statement, which calls {@code listener} after every few hundred documents. */
  public Mutation onProgress(Consumer<Progress> listener) {
    return new Mutation(statement, Objects.requireNonNull(listener));
  }

  /** Runs it to its end. */
  public Progress run() {
    return steps(row -> {});
  }

  /** Runs it to its end, and returns the rows of its {@code RETURNING}. */
  public <T> List<T> list(Class<T> type) {
    List<T> rows = new ArrayList<>();
    forEach(type, rows::add);
    return rows;
  }

  /** Runs it, and gives each row of its {@code RETURNING} to {@code action} as it comes. */
  public <T> Progress forEach(Class<T> type, Consumer<? super T> action) {
    return steps(row -> action.accept(statement.service().store.json.read(row, type)));
  }

  private Progress steps(Consumer<byte[]> action) {
    long run = Calls.run(statement.request("StartMutation")).next(Long.class);
    Progress progress = new Progress(0, 0);
    try {
      while (!Thread.currentThread().isInterrupted()) {
        Reply step = Calls.run(new Request("StepMutation").with("run", run).deep());
        boolean hasStepped = step.next(Boolean.class);
        progress = new Progress(step.next(Long.class), step.next(Long.class));
        if (!hasStepped) {
          return progress;
        }
        report(step, progress, action);
      }
      throw new WaitInterruptedException(summary(progress) + ": the thread was interrupted");
    } finally {
      Handles.forget(run);
    }
  }

  private void report(Reply step, Progress progress, Consumer<byte[]> action) {
    try {
      listener.accept(progress);
      while (step.hasNext()) {
        action.accept(step.nextText());
      }
    } catch (RuntimeException failure) {
      // The exception is the application's own, so the count goes beside it.
      failure.addSuppressed(new IllegalStateException(summary(progress)));
      throw failure;
    }
  }

  private static String summary(Progress progress) {
    String noun = progress.changed() == 1 ? " document" : " documents";
    return "stopped after changing " + progress.changed() + noun;
  }
}
