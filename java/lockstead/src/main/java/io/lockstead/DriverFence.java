package io.lockstead;

import com.fasterxml.jackson.databind.JsonNode;

/**
 * The statement that makes a MongoDB transaction depend on a lock. It goes first in the
 * transaction.
 *
 * @param database the database to run it on
 * @param command the command, as JSON
 * @param refusalCode the code that it fails with once the lock has passed on
 */
public record DriverFence(String database, String command, int refusalCode) {
  static DriverFence of(Reply reply) {
    JsonNode fence = reply.next(JsonNode.class);
    return new DriverFence(
        fence.get("database").asText(),
        fence.get("command").toString(),
        fence.get("refusal_code").asInt());
  }
}
