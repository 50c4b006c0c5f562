package io.lockstead;

import java.util.List;
import java.util.Optional;

/**
 * Some rows of a result.
 *
 * @param <T> the class of a row
 * @param rows the rows
 * @param next the cursor for the next page, unless this is the last
 */
public record Page<T>(List<T> rows, Optional<String> next) {}
