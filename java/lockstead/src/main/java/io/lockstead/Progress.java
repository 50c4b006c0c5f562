package io.lockstead;

/**
 * How far an {@code UPDATE} or a {@code DELETE} has got.
 *
 * @param changed the documents that it has updated or deleted
 * @param matched those, and the matches that were already as it would leave them
 */
public record Progress(long changed, long matched) {}
