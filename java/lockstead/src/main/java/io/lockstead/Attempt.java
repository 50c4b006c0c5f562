package io.lockstead;

import com.fasterxml.jackson.databind.JsonNode;
import java.time.Instant;
import java.util.Objects;
import java.util.Optional;

/** One attempt at a task. Writes under its fence stop when it loses its task. */
public final class Attempt extends Lease {
  private final Service service;
  private final JsonNode assignment;

  Attempt(Service service, Reply claimed) {
    super(claimed);
    this.service = service;
    this.assignment = claimed.next(JsonNode.class);
  }

  /** The run's id. */
  public String run() {
    return assignment.get("run").asText();
  }

  /** The task's id. */
  public String task() {
    return assignment.get("id").asText();
  }

  /** Which attempt this is, counting from 1. */
  public int number() {
    return assignment.get("attempt").asInt();
  }

  /** The same in every attempt at this task and in no other's, for systems that take one. */
  public String idempotencyKey() {
    return assignment.get("idempotency_key").asText();
  }

  /** The time of the tick that started the run, or that its graph was to start at. */
  public Optional<Instant> scheduledFor() {
    return Optional.ofNullable(assignment.path("scheduled_for").textValue()).map(Instant::parse);
  }

  /** The input of the whole run, unless that is null. */
  public <T> Optional<T> runInput(Class<T> type) {
    return read(assignment.get("run_input"), type);
  }

  /** The result of a parent that succeeded, unless that is null. */
  public <T> Optional<T> result(String parent, Class<T> type) {
    return read(assignment.get("results").get(parent), type);
  }

  /** The error of a parent that failed and let the run continue. */
  public Optional<String> error(String parent) {
    return Optional.ofNullable(assignment.get("errors").path(parent).textValue());
  }

  /** Says how far the work has come, from 0 to 100, for the run's status. */
  public void progress(int percent, String note) {
    Request request = request("ReportProgress").with("note", Objects.requireNonNull(note));
    Calls.run(request.with("percent", Math.max(0, Math.min(100, percent))));
  }

  /** Starts a run that this task waits for. Any attempt that gives the same graph gets that run. */
  public Run startSubRun(Graph graph) {
    Request request = request("StartSubRun").with("graph", graph.write(service.store.json));
    return new Run(service, Calls.run(request.deep()).next(String.class));
  }

  @Override
  public String toString() {
    return "Attempt(" + number() + " at task " + task() + " of run " + run() + ")";
  }

  <T> T input(Class<T> type) {
    return service.store.json.read(assignment.get("input"), type);
  }

  Request request(String operation) {
    return new Request(operation).with("attempt", handle);
  }

  private <T> Optional<T> read(JsonNode value, Class<T> type) {
    return value == null || value.isNull()
        ? Optional.empty()
        : Optional.of(service.store.json.read(value, type));
  }
}
