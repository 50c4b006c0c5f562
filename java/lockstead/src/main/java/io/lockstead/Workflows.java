package io.lockstead;

import com.fasterxml.jackson.databind.JsonNode;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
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

  /** The runs that are kept, to be narrowed down and read in pages. */
  public RunQuery runs() {
    return new RunQuery(service, Map.of());
  }

  /** Creates a schedule, or changes it. The service's workers start its runs. */
  public void schedule(String name, Schedule schedule) {
    Request request = named("DeclareSchedule", name).deep();
    Calls.run(request.with("schedule", schedule.write(service.store.json)));
  }

  /** Every schedule, with its last and next run. */
  public List<ScheduleStatus> schedules() {
    List<ScheduleStatus> all = new ArrayList<>();
    JsonNode schedules = Calls.run(service.request("ListSchedules")).next(JsonNode.class);
    schedules.forEach(schedule -> all.add(ScheduleStatus.of(schedule)));
    return List.copyOf(all);
  }

  /** Stops a schedule's ticks. */
  public void pauseSchedule(String name) {
    Calls.run(named("ChangeSchedule", name).with("change", "Pause"));
  }

  /** Has a schedule go on from its next tick. */
  public void resumeSchedule(String name) {
    Calls.run(named("ChangeSchedule", name).with("change", "Resume"));
  }

  /** Removes a schedule, and leaves its runs. */
  public void removeSchedule(String name) {
    Calls.run(named("ChangeSchedule", name).with("change", "Remove"));
  }

  /** A worker that has no handlers yet. */
  public Worker worker() {
    return new Worker(service);
  }

  private Request named(String operation, String name) {
    return service.request(operation).with("name", Objects.requireNonNull(name));
  }

  private Run start(String id, Graph graph) {
    Request request = service.request("Submit").with("id", id).deep();
    return run(
        Calls.run(request.with("graph", graph.write(service.store.json))).next(String.class));
  }
}
