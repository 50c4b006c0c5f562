package io.lockstead;

import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.CompletableFuture;

/** The settings of a worker, which does the tasks of some types. It is for one thread. */
public final class Worker {
  /**
   * Does one task.
   *
   * @param <I> the class of the task's input
   */
  @FunctionalInterface
  public interface Handler<I> {
    /**
     * Returns the task's result, which may be null. It is interrupted if its attempt is lost, times
     * out or is cancelled.
     */
    Object handle(Attempt attempt, I input) throws Exception;
  }

  private record Handled(List<String> kind, int concurrency, TaskRunner<?> runner) {}

  private final Service service;
  private final Request request;
  private final List<Handled> handled = new ArrayList<>();

  Worker(Service service) {
    this.service = service;
    this.request = service.request("StartWorker");
  }

  /** What a run's status calls it; by default, its host and process id. */
  public Worker name(String name) {
    request.with("name", Objects.requireNonNull(name));
    return this;
  }

  /** How long its tasks wait for it if it dies; 45 s by default. It renews by itself. */
  public Worker lease(Duration lease) {
    request.with("lease", Objects.requireNonNull(lease));
    return this;
  }

  /** Does the tasks of a type, on so many threads of their own. */
  public <I> Worker handle(String type, int concurrency, Class<I> input, Handler<I> handler) {
    return handle(type, "1", concurrency, input, handler);
  }

  /** The same for one version of the type. */
  public <I> Worker handle(
      String type, String version, int concurrency, Class<I> input, Handler<I> handler) {
    TaskRunner<I> runner = new TaskRunner<>(service, input, handler);
    handled.add(new Handled(List.of(type, version), concurrency, runner));
    return this;
  }

  /** Works until it or its store is closed, through any outage. */
  public Background start() {
    if (handled.isEmpty()) {
      throw new InvalidException("a worker needs a handler");
    }
    List<?> types =
        handled.stream()
            .map(one -> Map.of("kind", one.kind(), "concurrency", one.concurrency()))
            .toList();
    long handle = Calls.run(request.with("types", types)).next(Long.class);

    List<Thread> threads = new ArrayList<>();
    for (int place = 0; place < handled.size(); place++) {
      Handled one = handled.get(place);
      Request next = new Request("NextAttempt").with("worker", handle).with("place", place);
      for (int count = 0; count < one.concurrency(); count++) {
        String name = "lockstead-worker-" + one.kind().get(0);
        threads.add(Threads.daemon(name, () -> one.runner().runAll(next)));
      }
    }
    CompletableFuture<Void> ended =
        Calls.submit(new Request("AwaitWorker").with("worker", handle), reply -> null);
    Runnable stop = () -> Calls.run(new Request("StopWorker").with("worker", handle));
    return service.store.track(new Background(stop, threads, ended, service.store.shutdownTimeout));
  }
}
