package io.lockstead;

/**
 * Whoever leads an election.
 *
 * @param identity how the candidate named itself
 * @param term tells this term from the one before
 */
public record Leader(String identity, long term) {}
