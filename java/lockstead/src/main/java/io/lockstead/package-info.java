/**
 * Documents, queries, fenced locks, leader election and workflows on the database that you already
 * run. Start at {@link io.lockstead.Store}.
 *
 * <p>Everything here may be shared between threads, unless its class says otherwise. Every failure
 * is a {@link io.lockstead.LocksteadException}, which is unchecked.
 */
package io.lockstead;
