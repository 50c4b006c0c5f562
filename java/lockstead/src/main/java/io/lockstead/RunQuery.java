package io.lockstead;

import com.fasterxml.jackson.databind.JsonNode;
import java.time.Instant;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Optional;

/** Some of a service's runs, the newest first. Each setting returns a new one. */
public final class RunQuery {
  private final Service service;
  private final Map<String, String> filter;

  RunQuery(Service service, Map<String, String> filter) {
    this.service = service;
    this.filter = filter;
  }

  /** Only those in this state. */
  public RunQuery state(RunStatus.State state) {
    return with("state", state.name().toLowerCase(Locale.ROOT));
  }

  /** Only those that ended at this time or later. */
  public RunQuery endedSince(Instant time) {
    return with("since", time.toString());
  }

  /** Only those that ended before this time. */
  public RunQuery endedBefore(Instant time) {
    return with("before", time.toString());
  }

  /** The first page, of up to 1,000 runs. */
  public Page<RunStatus> page(int size) {
    return page(size, null);
  }

  /** The page after the one that gave this cursor. */
  public Page<RunStatus> page(int size, String cursor) {
    Request request = service.request("ListRuns").with("limit", size).with("cursor", cursor);
    filter.forEach(request::with);
    JsonNode page = Calls.run(request).next(JsonNode.class);
    List<RunStatus> runs = new ArrayList<>();
    page.get("runs").forEach(run -> runs.add(RunStatus.from(run)));
    return new Page<>(List.copyOf(runs), Optional.ofNullable(page.get("cursor").textValue()));
  }

  private RunQuery with(String field, String value) {
    Map<String, String> changed = new HashMap<>(filter);
    changed.put(field, value);
    return new RunQuery(service, changed);
  }
}
