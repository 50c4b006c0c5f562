package io.lockstead;

import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;

/** One step of a run. Each setting returns a new one. */
public final class Task {
  final Map<String, Object> fields;

  private Task(Map<String, Object> fields) {
    this.fields = fields;
  }

  /** A task with its name within the run, and the type that says which workers do it. */
  public static Task of(String id, String type) {
    return new Task(Map.of("id", id, "type", type));
  }

  /** The ids of its parents, which must end before it starts. */
  public Task after(String... parents) {
    return with("after", List.of(parents));
  }

  /** What its worker gets. */
  public Task input(Object input) {
    return with("input", input);
  }

  /** Only a worker of the same version takes it; {@code 1} by default. */
  public Task version(String version) {
    return with("version", version);
  }

  /** How long it waits once its parents have ended. */
  public Task delay(Duration delay) {
    return with("delay", Graph.text(delay));
  }

  /** Of the ready tasks of a type, the highest goes first; 0 by default. */
  public Task priority(int priority) {
    return with("priority", priority);
  }

  /** How long one attempt may take. */
  public Task timeout(Duration timeout) {
    return with("timeout", Graph.text(timeout));
  }

  /** How many more attempts may follow the first; 3 by default. */
  public Task retries(int retries) {
    return with("retries", retries);
  }

  /** The pause before the first retry, which doubles for each further one; 1 s by default. */
  public Task backoff(Duration backoff) {
    return with("backoff", Graph.text(backoff));
  }

  /** Never starts it twice, unless somebody retries the run. */
  public Task notIdempotent() {
    return with("idempotent", false);
  }

  /** Lets its children run although it has failed for good. */
  public Task continueOnFailure() {
    return with("on_failure", "continue");
  }

  private Task with(String field, Object value) {
    Map<String, Object> changed = new HashMap<>(fields);
    changed.put(field, Objects.requireNonNull(value, field));
    return new Task(changed);
  }
}
