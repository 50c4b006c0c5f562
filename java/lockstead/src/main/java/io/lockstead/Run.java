package io.lockstead;

import com.fasterxml.jackson.databind.JsonNode;
import java.util.List;
import java.util.Objects;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;

/** A run, by its id. Making one does no I/O. */
public final class Run {
  private final Service service;
  private final String id;

  Run(Service service, String id) {
    this.service = service;
    this.id = Objects.requireNonNull(id);
  }

  /** Its id. */
  public String id() {
    return id;
  }

  /** How it and its tasks stand. */
  public RunStatus status() {
    return RunStatus.of(Calls.run(request("GetRun").with("once_ended", false)));
  }

  /** Waits until it has ended, through any outage, and says how. */
  public RunStatus await() {
    return RunStatus.of(Calls.runInterruptibly(request("GetRun").with("once_ended", true)));
  }

  /** The same as a future. Cancelling that does not cancel the run. */
  public CompletableFuture<RunStatus> awaitAsync() {
    return Calls.submit(request("GetRun").with("once_ended", true), RunStatus::of);
  }

  /** The result of a task, once it has one that is not null. */
  public <T> Optional<T> result(String task, Class<T> type) {
    Request request = request("GetResult").with("task", Objects.requireNonNull(task));
    JsonNode result = Calls.run(request).next(JsonNode.class);
    return result.isNull() ? Optional.empty() : Optional.of(service.store.json.read(result, type));
  }

  /** Ends it and its sub-runs. From now on, its attempts' results and fenced writes are refused. */
  public void cancel() {
    Calls.run(request("ChangeRun").with("change", "Cancel"));
  }

  /** Gives fresh attempts to the tasks that stopped it, are parked or never ran. */
  public void retry() {
    Calls.run(request("ChangeRun").with("change", "Retry"));
  }

  /** Removes a run that has ended, with its results, which frees its id. */
  public void remove() {
    Calls.run(request("ChangeRun").with("change", "Remove"));
  }

  @Override
  public String toString() {
    return "Run(" + id + ")";
  }

  private Request request(String operation) {
    return new Request(operation).with("run", List.of(service.reference, id)).deep();
  }
}
