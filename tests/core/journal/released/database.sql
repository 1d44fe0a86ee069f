-- Made by make.py with release 0.1.0, whose tables are the same in both databases.
CREATE TABLE codemode_version (version INTEGER NOT NULL);
INSERT INTO codemode_version VALUES (1);
CREATE TABLE codemode_sessions (
            session BYTEA PRIMARY KEY,
            value_bytes BIGINT NOT NULL,
            expires DOUBLE PRECISION NOT NULL
        );
INSERT INTO codemode_sessions VALUES (X'76616C756573', 148, 32503680000.0);
INSERT INTO codemode_sessions VALUES (X'706175736564', 148, 32503680000.0);
CREATE TABLE codemode_values (
            session BYTEA NOT NULL REFERENCES codemode_sessions ON DELETE CASCADE,
            key BYTEA NOT NULL,
            value BYTEA NOT NULL,
            cost BIGINT NOT NULL,
            PRIMARY KEY (session, key)
        );
INSERT INTO codemode_values VALUES (X'76616C756573', X'616C6C', X'7B226E616D65223A225A6FC3AB222C226279746573223A225C7530303030624150383D222C22626967223A225C75303030306E343030303030303030303030303030303030222C226E6F223A6E756C6C7D', 148);
INSERT INTO codemode_values VALUES (X'706175736564', X'63697479', X'2254726F6D73C3B822', 77);
INSERT INTO codemode_values VALUES (X'706175736564', X'766973697473', X'32', 71);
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
INSERT INTO codemode_logs VALUES (X'706175736564', X'63373766666636653930343936', 21, 'paused', 3458651382217111600, 1.79821152312929940231e+09, 32503680000.0);
INSERT INTO codemode_logs VALUES (X'706175736564207477696365', X'63386561646234316236373135', 13, 'paused', 3458651382217111600, 1.79821152317678332327e+09, 32503680000.0);
INSERT INTO codemode_logs VALUES (X'646972656374', X'63366633306264666664313132', 3, 'paused', 3458651382217111600, 1.79821152320495438576e+09, 32503680000.0);
INSERT INTO codemode_logs VALUES (X'656E646564', X'63363866366130373465616338', 6, 'ended', 3458651382217111600, 1.79821152321154737472e+09, 32503680000.0);
INSERT INTO codemode_logs VALUES (X'656E646564', X'6C6F672F63656C6C73', 3, 'free', 3458651382217111600, 1.7982115232270152569e+09, 32503680000.0);
INSERT INTO codemode_logs VALUES (X'6167656E74', X'6C6F672F6167656E74', 10, 'free', 3458651382217111600, 1.79821152323749589921e+09, 32503680000.0);
INSERT INTO codemode_logs VALUES (X'6167656E74', X'63386433303135653665396264', 6, 'paused', 3458651382217111600, 1.79821152328014516831e+09, 32503680000.0);
INSERT INTO codemode_logs VALUES (X'696E746572727570746564', X'63393738306462663761343930', 6, 'running', 9109785158104241230, 1.79821152397669291496e+09, 32503680000.0);
CREATE TABLE codemode_entries (
            session BYTEA NOT NULL,
            name BYTEA NOT NULL,
            position BIGINT NOT NULL,
            entry TEXT NOT NULL,
            PRIMARY KEY (session, name, position),
            FOREIGN KEY (session, name) REFERENCES codemode_logs ON DELETE CASCADE
        );
INSERT INTO codemode_entries VALUES (X'706175736564', X'63373766666636653930343936', 0, '["Begun",1,"x","interface Order { total: number; scan: Uint8Array; serial: bigint }\nenum Speed { Fast = \"fast\" }\nconst city = load(\"city\") as string;\nstore(\"visits\", load(\"visits\") + 1);\nconst order: Order = await tools.look_up({ order: 7 });\nconst failure = await tools.look_up({ order: 0 }).catch((error: Error) => error.name);\nawait new Promise<void>((wake) => setTimeout(wake, 5));\nconst label = JSON.stringify([\n  Date.now(), new Date().toISOString(), performance.now(),\n  Math.random(), crypto.randomUUID(), [...crypto.getRandomValues(new Uint8Array(4))], Math.random(),\n  order.total.toLocaleString(\"de-DE\"), new URL(\"../b?c=d e\", \"https://example.com/a/\").href,\n]);\ntext(\"before the pause\");\nconst receipts = await Promise.all([\n  tools.ship({ to: { city }, label, parcels: [{ grams: 5 }], speed: Speed.Fast }),\n  tools.refund({ amount: order.total, card: { last_four: \"4242\" } }),\n  tools.remind({ on: \"2030-01-01\" }),\n]);\ntext(\"after the pause\");\nreturn { order, failure, label, receipts, visits: load(\"visits\") };\n","89cca9fa51cf2a9987295980822ae2d5",false]');
INSERT INTO codemode_entries VALUES (X'706175736564', X'63373766666636653930343936', 1, '["Answered","\"Troms\u00f8\""]');
INSERT INTO codemode_entries VALUES (X'706175736564', X'63373766666636653930343936', 2, '["Answered","1"]');
INSERT INTO codemode_entries VALUES (X'706175736564', X'63373766666636653930343936', 3, '["Stored"]');
INSERT INTO codemode_entries VALUES (X'706175736564', X'63373766666636653930343936', 4, '["Issued","look_up","{\"order\":7}"]');
INSERT INTO codemode_entries VALUES (X'706175736564', X'63373766666636653930343936', 5, '["Started",1]');
INSERT INTO codemode_entries VALUES (X'706175736564', X'63373766666636653930343936', 6, '["Ended",1,"look_up","ok","","{\"total\":250.5,\"scan\":\"\\u0000bAP8=\",\"serial\":\"\\u0000n400000000000000000\"}",1798211523.116121,0.016680017999988195]');
INSERT INTO codemode_entries VALUES (X'706175736564', X'63373766666636653930343936', 7, '["Issued","look_up","{\"order\":0}"]');
INSERT INTO codemode_entries VALUES (X'706175736564', X'63373766666636653930343936', 8, '["Started",2]');
INSERT INTO codemode_entries VALUES (X'706175736564', X'63373766666636653930343936', 9, '["Ended",2,"look_up","aborted","aborted","",1798211523.135368,0.0032126019999623168]');
INSERT INTO codemode_entries VALUES (X'706175736564', X'63373766666636653930343936', 10, '["TimerFired",1,2]');
INSERT INTO codemode_entries VALUES (X'706175736564', X'63373766666636653930343936', 11, '["ClockRead",1798211523146.0,4]');
INSERT INTO codemode_entries VALUES (X'706175736564', X'63373766666636653930343936', 12, '["Issued","ship","{\"to\":{\"city\":\"Troms\u00f8\"},\"label\":\"[1798211523146,\\\"2026-12-25T15:12:03.146Z\\\",0,0.7079842781018858,\\\"4613102b-d810-4d32-b41b-ab1e8f2b7a5f\\\",[230,156,35,88],0.08469545601592632,\\\"250,5\\\",\\\"https://example.com/b?c=d%20e\\\"]\",\"parcels\":[{\"grams\":5}],\"speed\":\"fast\"}"]');
INSERT INTO codemode_entries VALUES (X'706175736564', X'63373766666636653930343936', 13, '["Issued","refund","{\"amount\":250.5,\"card\":{\"last_four\":\"4242\"}}"]');
INSERT INTO codemode_entries VALUES (X'706175736564', X'63373766666636653930343936', 14, '["Issued","remind","{\"on\":\"2030-01-01\"}"]');
INSERT INTO codemode_entries VALUES (X'706175736564', X'63373766666636653930343936', 15, '["Asked",3,"approval_6a12156ee1e8e695e777e168","ship","{\"to\":{\"city\":\"Troms\u00f8\"},\"label\":\"[1798211523146,\\\"2026-12-25T15:12:03.146Z\\\",0,0.7079842781018858,\\\"4613102b-d810-4d32-b41b-ab1e8f2b7a5f\\\",[230,156,35,88],0.08469545601592632,\\\"250,5\\\",\\\"https://example.com/b?c=d%20e\\\"]\",\"parcels\":[{\"grams\":5}],\"speed\":\"fast\"}","b60e61b17743dc03c5124e7a30603f583e571e9894b8436c10169cf2e196398e",33334211523.151855]');
INSERT INTO codemode_entries VALUES (X'706175736564', X'63373766666636653930343936', 16, '["Asked",4,"approval_17ec98192000852dcdb14b5f","refund","{\"amount\":250.5,\"card\":{\"last_four\":\"4242\"}}","5002529bdf7e94a7a1d7af7865886f3b2930d584e0ef1dfd1fa16d489ac62b78",33334211523.155193]');
INSERT INTO codemode_entries VALUES (X'706175736564', X'63373766666636653930343936', 17, '["Asked",5,"approval_71662266de80ea9b829d5141","remind","{\"on\":\"2030-01-01\"}","dddab86ad4a062338cfdfa9ee5754cf1c301e327e12561dac47642af77ebdaed",33334211523.15577]');
INSERT INTO codemode_entries VALUES (X'706175736564', X'63373766666636653930343936', 18, '["Unread",1,[1,2]]');
INSERT INTO codemode_entries VALUES (X'706175736564', X'63373766666636653930343936', 19, '["Result","{\"status\":\"paused\",\"content\":[{\"text\":\"Script paused with cell ID c77fff6e90496\\nWall time 0.1 seconds\\nOutput:\\nbefore the pause\\nThese calls await a person''s approval, and have not run:\\n  ship({\\\"to\\\":{\\\"city\\\":\\\"Troms\\u00f8\\\"},\\\"label\\\":\\\"[1798211523146,\\\\\\\"2026-12-25T15:12:03.146Z\\\\\\\",0,0.7079842781018858,\\\\\\\"\\u2026)\\n  refund({\\\"amount\\\":250.5,\\\"card\\\":{\\\"last_four\\\":\\\"4242\\\"}})\\n  remind({\\\"on\\\":\\\"2030-01-01\\\"})\\nDo not repeat them. Once they are decided, the cell goes on and you get its result.\",\"type\":\"text\"}],\"value\":\"null\",\"output\":\"before the pause\",\"error\":null,\"calls\":[[\"x/code-1\",\"look_up\",\"{\\\"order\\\":7}\",\"{\\\"total\\\":250.5,\\\"scan\\\":\\\"\\\\u0000bAP8=\\\",\\\"serial\\\":\\\"\\\\u0000n400000000000000000\\\"}\",\"ok\",\"2026-12-25T15:12:03.116121+00:00\",0.016680017999988195,false],[\"x/code-2\",\"look_up\",\"{\\\"order\\\":0}\",\"\\\"aborted\\\"\",\"aborted\",\"2026-12-25T15:12:03.135368+00:00\",0.0032126019999623168,false]],\"notifications\":[],\"approvals\":[\"approval_6a12156ee1e8e695e777e168\",\"approval_17ec98192000852dcdb14b5f\",\"approval_71662266de80ea9b829d5141\"]}"]');
INSERT INTO codemode_entries VALUES (X'706175736564', X'63373766666636653930343936', 20, '["Shown",1,[1,2]]');
INSERT INTO codemode_entries VALUES (X'706175736564207477696365', X'63386561646234316236373135', 0, '["Begun",1,"x","const denied = await tools.refund({ amount: 1 }).catch((error) => error.message);\n[denied, await tools.refund({ amount: 2 })];\n","25742c39564c0bde360b64483392457c",false]');
INSERT INTO codemode_entries VALUES (X'706175736564207477696365', X'63386561646234316236373135', 1, '["Issued","refund","{\"amount\":1}"]');
INSERT INTO codemode_entries VALUES (X'706175736564207477696365', X'63386561646234316236373135', 2, '["Asked",1,"approval_cac058803454fd227500b910","refund","{\"amount\":1}","5002529bdf7e94a7a1d7af7865886f3b2930d584e0ef1dfd1fa16d489ac62b78",33334211523.1719]');
INSERT INTO codemode_entries VALUES (X'706175736564207477696365', X'63386561646234316236373135', 3, '["Unread",0,[]]');
INSERT INTO codemode_entries VALUES (X'706175736564207477696365', X'63386561646234316236373135', 4, '["Result","{\"status\":\"paused\",\"content\":[{\"text\":\"Script paused with cell ID c8eadb41b6715\\nWall time 0.0 seconds\\nOutput:\\nThese calls await a person''s approval, and have not run:\\n  refund({\\\"amount\\\":1})\\nDo not repeat them. Once they are decided, the cell goes on and you get its result.\",\"type\":\"text\"}],\"value\":\"null\",\"output\":\"\",\"error\":null,\"calls\":[],\"notifications\":[],\"approvals\":[\"approval_cac058803454fd227500b910\"]}"]');
INSERT INTO codemode_entries VALUES (X'706175736564207477696365', X'63386561646234316236373135', 5, '["Shown",0,[]]');
INSERT INTO codemode_entries VALUES (X'706175736564207477696365', X'63386561646234316236373135', 6, '["Resumed","5d4799daa4ece460",[],{"approval_cac058803454fd227500b910":"too little"}]');
INSERT INTO codemode_entries VALUES (X'706175736564207477696365', X'63386561646234316236373135', 7, '["Ended",1,"refund","denied","refund was denied, and did not run: too little","",1798211523.189742,7.356999992680358e-05]');
INSERT INTO codemode_entries VALUES (X'706175736564207477696365', X'63386561646234316236373135', 8, '["Issued","refund","{\"amount\":2}"]');
INSERT INTO codemode_entries VALUES (X'706175736564207477696365', X'63386561646234316236373135', 9, '["Asked",2,"approval_db6191a131ffe85be83e09ef","refund","{\"amount\":2}","5002529bdf7e94a7a1d7af7865886f3b2930d584e0ef1dfd1fa16d489ac62b78",33334211523.193077]');
INSERT INTO codemode_entries VALUES (X'706175736564207477696365', X'63386561646234316236373135', 10, '["Unread",0,[1]]');
INSERT INTO codemode_entries VALUES (X'706175736564207477696365', X'63386561646234316236373135', 11, '["Result","{\"status\":\"paused\",\"content\":[{\"text\":\"Script paused with cell ID c8eadb41b6715\\nWall time 0.0 seconds\\nOutput:\\nThese calls await a person''s approval, and have not run:\\n  refund({\\\"amount\\\":2})\\nDo not repeat them. Once they are decided, the cell goes on and you get its result.\",\"type\":\"text\"}],\"value\":\"null\",\"output\":\"\",\"error\":null,\"calls\":[[\"x/code-1\",\"refund\",\"{\\\"amount\\\":1}\",\"\\\"refund was denied, and did not run: too little\\\"\",\"denied\",\"2026-12-25T15:12:03.189742+00:00\",7.356999992680358e-05,false]],\"notifications\":[],\"approvals\":[\"approval_db6191a131ffe85be83e09ef\"]}"]');
INSERT INTO codemode_entries VALUES (X'706175736564207477696365', X'63386561646234316236373135', 12, '["Shown",0,[1]]');
INSERT INTO codemode_entries VALUES (X'646972656374', X'63366633306264666664313132', 0, '["Begun",1,"x","return await tools[\"refund\"]()","00000000000000000000000000000000",true]');
INSERT INTO codemode_entries VALUES (X'646972656374', X'63366633306264666664313132', 1, '["Asked",1,"approval_086d9a2fd460a0831fa5dac7","refund","{\"amount\":3}","5002529bdf7e94a7a1d7af7865886f3b2930d584e0ef1dfd1fa16d489ac62b78",33334211523.203915]');
INSERT INTO codemode_entries VALUES (X'646972656374', X'63366633306264666664313132', 2, '["Result","{\"status\":\"paused\",\"content\":[{\"text\":\"Script paused with cell ID c6f30bdffd112\\nWall time 0.0 seconds\\nOutput:\\nThese calls await a person''s approval, and have not run:\\n  refund({\\\"amount\\\":3})\\nDo not repeat them. Once they are decided, the cell goes on and you get its result.\",\"type\":\"text\"}],\"value\":\"null\",\"output\":\"\",\"error\":null,\"calls\":[],\"notifications\":[],\"approvals\":[\"approval_086d9a2fd460a0831fa5dac7\"]}"]');
INSERT INTO codemode_entries VALUES (X'656E646564', X'63363866366130373465616338', 0, '["Begun",1,"exec_79c8561729da51d0b0bf9c35","text(''seen''); (await tools.look_up({ order: 7 })).total","82fcd85676241508489c16a9fe71f994",false]');
INSERT INTO codemode_entries VALUES (X'656E646564', X'63363866366130373465616338', 1, '["Issued","look_up","{\"order\":7}"]');
INSERT INTO codemode_entries VALUES (X'656E646564', X'63363866366130373465616338', 2, '["Started",1]');
INSERT INTO codemode_entries VALUES (X'656E646564', X'63363866366130373465616338', 3, '["Ended",1,"look_up","ok","","{\"total\":250.5,\"scan\":\"\\u0000bAP8=\",\"serial\":\"\\u0000n400000000000000000\"}",1798211523.211029,0.0024309050000965726]');
INSERT INTO codemode_entries VALUES (X'656E646564', X'63363866366130373465616338', 4, '["Shown",2,[1]]');
INSERT INTO codemode_entries VALUES (X'656E646564', X'63363866366130373465616338', 5, '["Result","{\"status\":\"completed\",\"content\":[{\"text\":\"Script completed\\nWall time 0.0 seconds\\nOutput:\\nseen\\n250.5\",\"type\":\"text\"}],\"value\":\"250.5\",\"output\":\"seen\\n250.5\",\"error\":null,\"calls\":[[\"exec_79c8561729da51d0b0bf9c35/code-1\",\"look_up\",\"{\\\"order\\\":7}\",\"{\\\"total\\\":250.5,\\\"scan\\\":\\\"\\\\u0000bAP8=\\\",\\\"serial\\\":\\\"\\\\u0000n400000000000000000\\\"}\",\"ok\",\"2026-12-25T15:12:03.211029+00:00\",0.0024309050000965726,false]],\"notifications\":[],\"approvals\":[]}"]');
INSERT INTO codemode_entries VALUES (X'656E646564', X'6C6F672F63656C6C73', 0, '#1 17d7bd1615016f3b');
INSERT INTO codemode_entries VALUES (X'656E646564', X'6C6F672F63656C6C73', 1, '"c68f6a074eac8"');
INSERT INTO codemode_entries VALUES (X'656E646564', X'6C6F672F63656C6C73', 2, '{"name":"Zo\u00eb","numbers":[1,2.5,null]}');
INSERT INTO codemode_entries VALUES (X'6167656E74', X'6C6F672F6167656E74', 0, '#1 6e7c94c17f89885f');
INSERT INTO codemode_entries VALUES (X'6167656E74', X'6C6F672F6167656E74', 1, '{"at":"2026-12-25 15:12:03.261520+00:00","kind":"begun","version":1}');
INSERT INTO codemode_entries VALUES (X'6167656E74', X'6C6F672F6167656E74', 2, '{"at":"2026-12-25 15:12:03.260676+00:00","kind":"said","text":"Hello."}');
INSERT INTO codemode_entries VALUES (X'6167656E74', X'6C6F672F6167656E74', 3, '{"at":"2026-12-25 15:12:03.264790+00:00","kind":"requested","number":1,"answers":null,"parent":null,"seconds":0.000262,"items":[{"type":"message","role":"assistant","content":"Hello."}],"usage":{"input_tokens":0,"output_tokens":0},"stop":"done","error":null}');
INSERT INTO codemode_entries VALUES (X'6167656E74', X'6C6F672F6167656E74', 4, '#1 4f8294c6ee9c160f');
INSERT INTO codemode_entries VALUES (X'6167656E74', X'6C6F672F6167656E74', 5, '{"at":"2026-12-25 15:12:03.270754+00:00","kind":"said","text":"Refund me."}');
INSERT INTO codemode_entries VALUES (X'6167656E74', X'6C6F672F6167656E74', 6, '{"at":"2026-12-25 15:12:03.271436+00:00","kind":"requested","number":2,"answers":null,"parent":null,"seconds":0.000176,"items":[{"type":"custom_tool_call","call_id":"call_1","name":"exec","input":"await tools.refund({ amount: 4 })"}],"usage":{"input_tokens":0,"output_tokens":0},"stop":"done","error":null}');
INSERT INTO codemode_entries VALUES (X'6167656E74', X'6C6F672F6167656E74', 7, '{"at":"2026-12-25 15:12:03.273138+00:00","kind":"started","call_id":"call_1","cell_id":null}');
INSERT INTO codemode_entries VALUES (X'6167656E74', X'6C6F672F6167656E74', 8, '{"at":"2026-12-25 15:12:03.275182+00:00","kind":"started","call_id":"call_1","cell_id":"c8d3015e6e9bd"}');
INSERT INTO codemode_entries VALUES (X'6167656E74', X'63386433303135653665396264', 0, '["Begun",1,"call_1","await tools.refund({ amount: 4 })","3628aaa17da039d3370d30208f71f53f",false]');
INSERT INTO codemode_entries VALUES (X'6167656E74', X'63386433303135653665396264', 1, '["Issued","refund","{\"amount\":4}"]');
INSERT INTO codemode_entries VALUES (X'6167656E74', X'63386433303135653665396264', 2, '["Asked",1,"approval_abb8b653bd0b1872e8e25e3c","refund","{\"amount\":4}","5002529bdf7e94a7a1d7af7865886f3b2930d584e0ef1dfd1fa16d489ac62b78",33334211523.276073]');
INSERT INTO codemode_entries VALUES (X'6167656E74', X'63386433303135653665396264', 3, '["Unread",0,[]]');
INSERT INTO codemode_entries VALUES (X'6167656E74', X'63386433303135653665396264', 4, '["Result","{\"status\":\"paused\",\"content\":[{\"text\":\"Script paused with cell ID c8d3015e6e9bd\\nWall time 0.0 seconds\\nOutput:\\nThese calls await a person''s approval, and have not run:\\n  refund({\\\"amount\\\":4})\\nDo not repeat them. Once they are decided, the cell goes on and you get its result.\",\"type\":\"text\"}],\"value\":\"null\",\"output\":\"\",\"error\":null,\"calls\":[],\"notifications\":[],\"approvals\":[\"approval_abb8b653bd0b1872e8e25e3c\"]}"]');
INSERT INTO codemode_entries VALUES (X'6167656E74', X'63386433303135653665396264', 5, '["Shown",0,[]]');
INSERT INTO codemode_entries VALUES (X'6167656E74', X'6C6F672F6167656E74', 9, '{"at":"2026-12-25 15:12:03.272415+00:00","kind":"answered","call_id":"call_1","status":"paused","seconds":0.010466,"cell_id":"c8d3015e6e9bd","calls":[],"items":[],"approval_ids":["approval_abb8b653bd0b1872e8e25e3c"]}');
INSERT INTO codemode_entries VALUES (X'696E746572727570746564', X'63393738306462663761343930', 0, '["Begun",1,"exec_801c71f382d50e06ac4ca87f","const { total } = await tools.look_up({ order: 7 });\ntext(\"never shown\");\n[total, await tools.charge().catch((error) => error.status)];\n","dfe7783524470a3e4868a8edc5461ce9",false]');
INSERT INTO codemode_entries VALUES (X'696E746572727570746564', X'63393738306462663761343930', 1, '["Issued","look_up","{\"order\":7}"]');
INSERT INTO codemode_entries VALUES (X'696E746572727570746564', X'63393738306462663761343930', 2, '["Started",1]');
INSERT INTO codemode_entries VALUES (X'696E746572727570746564', X'63393738306462663761343930', 3, '["Ended",1,"look_up","ok","","{\"total\":250.5,\"scan\":\"\\u0000bAP8=\",\"serial\":\"\\u0000n400000000000000000\"}",1798211523.965195,0.014336553000021013]');
INSERT INTO codemode_entries VALUES (X'696E746572727570746564', X'63393738306462663761343930', 4, '["Issued","charge","{}"]');
INSERT INTO codemode_entries VALUES (X'696E746572727570746564', X'63393738306462663761343930', 5, '["Started",2]');
CREATE INDEX codemode_sessions_by_expiry ON codemode_sessions (expires);
CREATE INDEX codemode_logs_by_expiry ON codemode_logs (expires);
