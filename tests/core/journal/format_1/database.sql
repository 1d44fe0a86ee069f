-- A database of format 1, with a stored value and a paused cell. Expiry is put off to the year 3000.
CREATE TABLE codemode_version (version INTEGER NOT NULL);
CREATE TABLE codemode_sessions (
    session BYTEA PRIMARY KEY,
    value_bytes BIGINT NOT NULL,
    expires DOUBLE PRECISION NOT NULL
);
CREATE TABLE codemode_values (
    session BYTEA NOT NULL REFERENCES codemode_sessions ON DELETE CASCADE,
    key BYTEA NOT NULL,
    value BYTEA NOT NULL,
    cost BIGINT NOT NULL,
    PRIMARY KEY (session, key)
);
CREATE TABLE codemode_logs (
    session BYTEA NOT NULL,
    name BYTEA NOT NULL,
    length BIGINT NOT NULL,
    state TEXT NOT NULL,
    writer BIGINT NOT NULL,
    created DOUBLE PRECISION NOT NULL,
    expires DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (session, name)
);
CREATE TABLE codemode_entries (
    session BYTEA NOT NULL,
    name BYTEA NOT NULL,
    position BIGINT NOT NULL,
    entry TEXT NOT NULL,
    PRIMARY KEY (session, name, position),
    FOREIGN KEY (session, name) REFERENCES codemode_logs ON DELETE CASCADE
);
CREATE INDEX codemode_sessions_by_expiry ON codemode_sessions (expires);
CREATE INDEX codemode_logs_by_expiry ON codemode_logs (expires);
INSERT INTO codemode_version VALUES (1);
INSERT INTO codemode_sessions VALUES (X'73', 78, 32503680000.0);
INSERT INTO codemode_values VALUES (X'73', X'637573746f6d6572', X'225a6fc3ab22', 78);
INSERT INTO codemode_logs VALUES (X'73', X'63333732646162646662336230', 16, 'paused', 3033077730675925718, 1798189825.8935273, 32503680000.0);
INSERT INTO codemode_entries VALUES (X'73', X'63333732646162646662336230', 0, '["Begun",1,"x","store(\"customer\", \"Zo\u00eb\");\nconst customer = load(\"customer\"), order = await tools.look_up({ order: 7 });\nawait new Promise((wake) => setTimeout(wake, 1));\ntext(\"asking\");\nconst refund = (amount) => tools.refund({ amount, key: Math.random(), at: Date.now() });\n[order, customer, ...(await Promise.all([refund(order.total), refund(1).catch(() => \"denied\")]))]","65e295ba80360cce07f92a753e384f67",false]');
INSERT INTO codemode_entries VALUES (X'73', X'63333732646162646662336230', 1, '["Stored"]');
INSERT INTO codemode_entries VALUES (X'73', X'63333732646162646662336230', 2, '["Answered","\"Zo\u00eb\""]');
INSERT INTO codemode_entries VALUES (X'73', X'63333732646162646662336230', 3, '["Issued","look_up","{\"order\":7}"]');
INSERT INTO codemode_entries VALUES (X'73', X'63333732646162646662336230', 4, '["Started",1]');
INSERT INTO codemode_entries VALUES (X'73', X'63333732646162646662336230', 5, '["Ended",1,"look_up","ok","","{\"total\":250.5,\"scan\":\"\\u0000bAP8=\",\"serial\":\"\\u0000n400000000000000000\"}",1798189825.826566,0.07177275300000474]');
INSERT INTO codemode_entries VALUES (X'73', X'63333732646162646662336230', 6, '["TimerFired",1,1]');
INSERT INTO codemode_entries VALUES (X'73', X'63333732646162646662336230', 7, '["ClockRead",1798189825905.5,1]');
INSERT INTO codemode_entries VALUES (X'73', X'63333732646162646662336230', 8, '["Issued","refund","{\"amount\":250.5,\"key\":0.7504900248090501,\"at\":1798189825905}"]');
INSERT INTO codemode_entries VALUES (X'73', X'63333732646162646662336230', 9, '["ClockRead",1798189825905.8,1]');
INSERT INTO codemode_entries VALUES (X'73', X'63333732646162646662336230', 10, '["Issued","refund","{\"amount\":1,\"key\":0.6630008766376777,\"at\":1798189825905}"]');
INSERT INTO codemode_entries VALUES (X'73', X'63333732646162646662336230', 11, '["Asked",2,"approval_31f6df907644d217651d2f67","refund","{\"amount\":250.5,\"key\":0.7504900248090501,\"at\":1798189825905}","ff419ebbeba438f66900abe77818ce940702bdfe70fa173cb94beecee8d3f112",32503680000.0]');
INSERT INTO codemode_entries VALUES (X'73', X'63333732646162646662336230', 12, '["Asked",3,"approval_8a3551f233a4258363b2146d","refund","{\"amount\":1,\"key\":0.6630008766376777,\"at\":1798189825905}","ff419ebbeba438f66900abe77818ce940702bdfe70fa173cb94beecee8d3f112",32503680000.0]');
INSERT INTO codemode_entries VALUES (X'73', X'63333732646162646662336230', 13, '["Unread",1,[1]]');
INSERT INTO codemode_entries VALUES (X'73', X'63333732646162646662336230', 14, '["Result","{\"status\":\"paused\",\"content\":[{\"text\":\"Script paused with cell ID c372dabdfb3b0\\nWall time 0.1 seconds\\nOutput:\\nasking\\nThese calls await a person''s approval, and have not run:\\n  refund({\\\"amount\\\":250.5,\\\"key\\\":0.7504900248090501,\\\"at\\\":1798189825905})\\n  refund({\\\"amount\\\":1,\\\"key\\\":0.6630008766376777,\\\"at\\\":1798189825905})\\nDo not repeat them. Once they are decided, the cell goes on and you get its result.\",\"type\":\"text\"}],\"value\":\"null\",\"output\":\"asking\",\"error\":null,\"calls\":[[\"x/code-1\",\"look_up\",\"{\\\"order\\\":7}\",\"{\\\"total\\\":250.5,\\\"scan\\\":\\\"\\\\u0000bAP8=\\\",\\\"serial\\\":\\\"\\\\u0000n400000000000000000\\\"}\",\"ok\",\"2026-12-25T09:10:25.826566+00:00\",0.07177275300000474,false]],\"notifications\":[],\"approvals\":[\"approval_31f6df907644d217651d2f67\",\"approval_8a3551f233a4258363b2146d\"]}"]');
INSERT INTO codemode_entries VALUES (X'73', X'63333732646162646662336230', 15, '["Shown",1,[1]]');
