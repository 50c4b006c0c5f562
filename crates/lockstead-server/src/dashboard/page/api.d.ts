// What /operator/overview answers with. Only the type checker reads this.

type Content = Node | string;
type Severity = "critical" | "unknown" | "warning";

interface Place {
  service: string;
  environment: string;
}

interface Summary {
  store: string;
  environment: string;
  has_management_api: boolean;
  services: string[];
  environments: string[];
  severities: Partial<Record<Severity, number>>;
  subjects: Record<string, number>;
  now_ms: number;
  surveyed_ms: number | null;
}

interface Reply<Row = unknown> {
  summary: Summary;
  gaps: { cause: string; as_of_ms: number | null }[];
  /** Whether the chosen service and environment do not exist. */
  is_nowhere: boolean;
  rows: Row[];
  total?: number;
  page?: number;
  pages?: number;
  cursor?: string | null;
  run?: Run;
  graph?: Pick<Task, "id" | "after" | "state">[];
  budgets?: Budget[];
  standing?: { role: string; position: number; lag: number | null; source: string | null; trouble: string | null } | null;
}

interface Alarm {
  severity: Severity;
  subject: string;
  service: string | null;
  environment: string | null;
  name: string | null;
  message: string;
  cause: string | null;
  since_ms: number | null;
}

interface Participant {
  identity: string;
  is_named: boolean;
  host: string;
  pid: string;
  mode: string;
  token: string | null;
  age_ms: number;
  state: string | null;
}

interface HeldLock extends Place {
  kind: string;
  name: string;
  holders: Participant[];
  holding: number;
  waiters: Participant[];
  waiting: number;
}

interface Task {
  id: string;
  type: string;
  after: string[];
  state: string;
  attempts: number;
  took_ms: number | null;
  worker: string | null;
  progress: { percent: number; note?: string } | null;
  error: string | null;
  stopped_run: boolean;
  sub_runs: string[];
}

interface Run extends Place {
  id: string;
  state: string;
  submitted_ms: number | null;
  ended_ms: number | null;
  parent: string | null;
  schedule: string | null;
  damage: string | null;
  counts: Record<string, number>;
  culprit: Task | null;
}

interface Schedule extends Place {
  name: string;
  cron: string;
  zone: string;
  paused: boolean;
  next_ms: number | null;
  last_ms: number | null;
  last_run: string | null;
  last_state: string | null;
}

interface Resource extends Place {
  collection?: string;
  what: string;
  state: string;
  progress?: { done: number; total: number } | null;
  cause?: string;
  notes?: string[];
  looked_ms: number;
}

interface Budget {
  control: string;
  limit: number;
  calls: Record<string, number>;
}

interface Downstream {
  kind: string;
  name: string;
  position: number;
  is_continuous: boolean;
  lag: number;
  delay_ms: number;
  silence_ms: number;
  trouble: string | null;
}

interface EnvironmentRow {
  environment: string;
  services: string[];
  is_in_use: boolean;
  idle_ms: number | null;
  locks: number;
  alarms: number;
}
