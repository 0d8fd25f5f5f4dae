-- Names are bytea, since AMQP allows what text does not. Times are milliseconds since the epoch.

CREATE TABLE messages (
    id uuid PRIMARY KEY,
    due bigint NOT NULL,
    -- The lease under which the message is claimed, or 0.
    holder bigint NOT NULL DEFAULT 0,
    body_size integer NOT NULL,
    -- 0 scheduled, 1 waiting in a siding, 2 parked.
    place smallint NOT NULL,
    -- Its release had begun when its holder was lost, so it may have been delivered.
    in_doubt boolean NOT NULL,
    vhost bytea NOT NULL,
    exchange bytea NOT NULL,
    -- Set for as long as the key reaches this message.
    key bytea,
    siding bytea,
    record bytea NOT NULL
) WITH (
    -- Every row dies soon after it is claimed. Truncating would lock out release.
    autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_cost_limit = 2000,
    vacuum_truncate = false, toast.vacuum_truncate = false
);
ALTER TABLE messages ALTER record SET STORAGE EXTERNAL;

CREATE INDEX messages_by_due ON messages (vhost, place, holder, due, id);
CREATE UNIQUE INDEX messages_by_key ON messages (key) WHERE key IS NOT NULL;
CREATE INDEX messages_by_siding ON messages (vhost, siding, due, id) WHERE siding IS NOT NULL AND holder = 0;

CREATE TABLE vhosts (name bytea PRIMARY KEY, paused bytea[] NOT NULL DEFAULT '{}');

CREATE TABLE notes (name bytea PRIMARY KEY, value bytea NOT NULL);
-- By this the admin commands tell that two sidecars answer for the same messages.
INSERT INTO notes VALUES ('store-id', convert_to(gen_random_uuid()::text, 'UTF8'));

CREATE TABLE leases (
    id bigint PRIMARY KEY,
    -- The application_name of the sidecar's connections.
    sidecar text NOT NULL,
    expires timestamptz NOT NULL
);

-- Each session's last change, by which it learns the outcome of a commit whose answer was lost.
CREATE TABLE receipts (
    session bigint PRIMARY KEY,
    serial bigint NOT NULL,
    repeated boolean NOT NULL DEFAULT false,
    used timestamptz NOT NULL DEFAULT now()
);

-- Minute -1 has the totals of each exchange. The other minutes have each vhost's messages by due time.
CREATE TABLE counts (
    minute bigint, vhost bytea, exchange bytea,
    pending bigint NOT NULL, pending_bytes bigint NOT NULL, parked bigint NOT NULL,
    PRIMARY KEY (minute, vhost, exchange)
);

-- What is yet to be folded into counts. Writers only append here, so they never wait for each other.
CREATE TABLE count_changes (LIKE counts);

-- A message moves by DELETE and INSERT; an UPDATE changes nothing that is counted.
CREATE FUNCTION count_change() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    sign integer := CASE TG_OP WHEN 'INSERT' THEN 1 ELSE -1 END;
BEGIN
    WITH counted AS (
        INSERT INTO holdover.count_changes
        SELECT due / 60000, vhost, exchange,
            sign * count(*) FILTER (WHERE place <> 2),
            sign * coalesce(sum(octet_length(record)) FILTER (WHERE place <> 2), 0),
            sign * count(*) FILTER (WHERE place = 2)
        FROM changed GROUP BY 1, 2, 3
        RETURNING vhost
    )
    INSERT INTO holdover.vhosts (name) SELECT DISTINCT vhost FROM counted WHERE sign = 1 ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;

CREATE TRIGGER count_inserted AFTER INSERT ON messages REFERENCING NEW TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION count_change();
CREATE TRIGGER count_deleted AFTER DELETE ON messages REFERENCING OLD TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION count_change();

CREATE FUNCTION fold_counts() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT pg_try_advisory_xact_lock('holdover.counts'::regclass::oid::bigint) THEN
        RETURN;
    END IF;
    WITH folded AS (DELETE FROM holdover.count_changes RETURNING *)
    MERGE INTO holdover.counts kept USING (
        SELECT coalesce(minute, -1) AS minute, vhost, coalesce(exchange, '') AS exchange,
            sum(pending) AS pending, sum(pending_bytes) AS pending_bytes, sum(parked) AS parked
        FROM folded GROUP BY GROUPING SETS ((vhost, exchange), (vhost, minute))
    ) change ON (kept.minute, kept.vhost, kept.exchange) = (change.minute, change.vhost, change.exchange)
    WHEN MATCHED AND kept.pending + change.pending = 0 AND kept.parked + change.parked = 0 THEN DELETE
    WHEN MATCHED THEN UPDATE SET
        pending = kept.pending + change.pending,
        pending_bytes = kept.pending_bytes + change.pending_bytes,
        parked = kept.parked + change.parked
    WHEN NOT MATCHED AND (change.pending <> 0 OR change.parked <> 0) THEN INSERT VALUES
        (change.minute, change.vhost, change.exchange, change.pending, change.pending_bytes, change.parked);
END $$;

CREATE VIEW backlogs AS
    SELECT vhost, exchange,
        sum(pending)::bigint AS pending, sum(pending_bytes)::bigint AS pending_bytes, sum(parked)::bigint AS parked
    FROM (SELECT * FROM counts WHERE minute = -1 UNION ALL SELECT * FROM count_changes) AS parts
    GROUP BY vhost, exchange HAVING sum(pending) + sum(parked) > 0;
