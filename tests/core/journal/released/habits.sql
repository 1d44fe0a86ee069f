-- Made by make.py with release 0.1.0, whose tables are the same in both databases.
CREATE TABLE codemode_version (version INTEGER NOT NULL);
INSERT INTO codemode_version VALUES (1);
CREATE TABLE codemode_sessions (
            session BYTEA PRIMARY KEY,
            value_bytes BIGINT NOT NULL,
            expires DOUBLE PRECISION NOT NULL
        );
INSERT INTO codemode_sessions VALUES (X'686162697473', 73, 32503680000.0);
CREATE TABLE codemode_values (
            session BYTEA NOT NULL REFERENCES codemode_sessions ON DELETE CASCADE,
            key BYTEA NOT NULL,
            value BYTEA NOT NULL,
            cost BIGINT NOT NULL,
            PRIMARY KEY (session, key)
        );
INSERT INTO codemode_values VALUES (X'686162697473', X'6B6579', X'226B65707422', 73);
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
INSERT INTO codemode_logs VALUES (X'686162697473', X'63363931613263316231646131', 12, 'paused', 5272962612245177658, 1.79821356025288653368e+09, 32503680000.0);
CREATE TABLE codemode_entries (
            session BYTEA NOT NULL,
            name BYTEA NOT NULL,
            position BIGINT NOT NULL,
            entry TEXT NOT NULL,
            PRIMARY KEY (session, name, position),
            FOREIGN KEY (session, name) REFERENCES codemode_logs ON DELETE CASCADE
        );
INSERT INTO codemode_entries VALUES (X'686162697473', X'63363931613263316231646131', 0, '["Begun",1,"x","\nstore(\"key\", \"kept\");\nconst order = await tools.look_up({ order: 7 }, { dropped: true });\nconst lacking = [typeof ALL_TOOLS[0].declaration, typeof as_settled, load(\"key\")];\nconst patch = `*** Begin Patch\\d`;\nconst first = await tools.refund({ amount: order.total }, \"dropped\");\ntext([first, await tools.look_up({ order: 7 }, 2).then(() => \"called\"), lacking, patch]);\nawait tools.look_upp({});\n","7d2e2ddc41e01c1b805140718e602605",false]');
INSERT INTO codemode_entries VALUES (X'686162697473', X'63363931613263316231646131', 1, '["Stored"]');
INSERT INTO codemode_entries VALUES (X'686162697473', X'63363931613263316231646131', 2, '["Issued","look_up","{\"order\":7}"]');
INSERT INTO codemode_entries VALUES (X'686162697473', X'63363931613263316231646131', 3, '["Started",1]');
INSERT INTO codemode_entries VALUES (X'686162697473', X'63363931613263316231646131', 4, '["Ended",1,"look_up","ok","","{\"total\":250.5,\"scan\":\"\\u0000bAP8=\",\"serial\":\"\\u0000n400000000000000000\"}",1798213560.243582,0.012562697999783268]');
INSERT INTO codemode_entries VALUES (X'686162697473', X'63363931613263316231646131', 5, '["Answered","[{\"name\":\"charge\",\"description\":\"\"},{\"name\":\"look_up\",\"description\":\"\"},{\"name\":\"refund\",\"description\":\"Pay money back.\\n\\n:returns: A receipt.\"},{\"name\":\"remind\",\"description\":\"Remind the customer.\"},{\"name\":\"ship\",\"description\":\"Ship an order.\\n\\nIt cannot be called back.\\n\\nReturns:\\n    A receipt.\"}]"]');
INSERT INTO codemode_entries VALUES (X'686162697473', X'63363931613263316231646131', 6, '["Answered","\"kept\""]');
INSERT INTO codemode_entries VALUES (X'686162697473', X'63363931613263316231646131', 7, '["Issued","refund","{\"amount\":250.5}"]');
INSERT INTO codemode_entries VALUES (X'686162697473', X'63363931613263316231646131', 8, '["Asked",2,"approval_4dcb3382db4d19e29b65eedc","refund","{\"amount\":250.5}","5002529bdf7e94a7a1d7af7865886f3b2930d584e0ef1dfd1fa16d489ac62b78",33334213560.27015]');
INSERT INTO codemode_entries VALUES (X'686162697473', X'63363931613263316231646131', 9, '["Unread",0,[1]]');
INSERT INTO codemode_entries VALUES (X'686162697473', X'63363931613263316231646131', 10, '["Result","{\"status\":\"paused\",\"content\":[{\"text\":\"Script paused with cell ID c691a2c1b1da1\\nWall time 0.0 seconds\\nOutput:\\nThese calls await a person''s approval, and have not run:\\n  refund({\\\"amount\\\":250.5})\\nDo not repeat them. Once they are decided, the cell goes on and you get its result.\",\"type\":\"text\"}],\"value\":\"null\",\"output\":\"\",\"error\":null,\"calls\":[[\"x/code-1\",\"look_up\",\"{\\\"order\\\":7}\",\"{\\\"total\\\":250.5,\\\"scan\\\":\\\"\\\\u0000bAP8=\\\",\\\"serial\\\":\\\"\\\\u0000n400000000000000000\\\"}\",\"ok\",\"2026-12-25T15:46:00.243582+00:00\",0.012562697999783268,false]],\"notifications\":[],\"approvals\":[\"approval_4dcb3382db4d19e29b65eedc\"]}"]');
INSERT INTO codemode_entries VALUES (X'686162697473', X'63363931613263316231646131', 11, '["Shown",0,[1]]');
CREATE INDEX codemode_sessions_by_expiry ON codemode_sessions (expires);
CREATE INDEX codemode_logs_by_expiry ON codemode_logs (expires);
