package io.lockstead;

import java.util.Objects;

/** One service's runs and workers. They need no declaration. */
public final class Workflows {
  private final Service service;

  Workflows(Service service) {
    this.service = service;
  }

  /** Starts a run under a new id. */
  public Run submit(Graph graph) {
    return start(null, graph);
  }

  /**
   * Starts a run, unless it has been started: one graph under one id again changes nothing.
   *
   * @throws ConflictException if the id has another graph
   */
  public Run submit(String id, Graph graph) {
    return start(Objects.requireNonNull(id), graph);
  }

  /** The run with this id. */
  public Run run(String id) {
    return new Run(service, id);
  }

  /** A worker that has no handlers yet. */
  public Worker worker() {
    return new Worker(service);
  }

  private Run start(String id, Graph graph) {
    Request request = service.request("Submit").with("id", id).deep();
    return run(
        Calls.run(request.with("graph", graph.write(service.store.json))).next(String.class));
  }
}
