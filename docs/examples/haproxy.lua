-- The action "lua.tokend SOCKET QUERY", for haproxy.cfg. It answers a refused
-- request itself. An accepted one gets the identity headers and txn.token_id.
core.register_action("tokend", {"http-req"}, function(txn, socket, query)
    local sent = txn.http:req_get_headers()
    local verdict = core.httpclient():get{
        dst = socket,
        url = "http://tokend/v1/auth?address=" .. txn.sf:src() .. "&" .. query,
        headers = {authorization = sent["authorization"], ["x-api-key"] = sent["x-api-key"]},
        timeout = 30000,
    }
    local function header(name)
        return verdict.headers and verdict.headers[name] and verdict.headers[name][0]
    end

    for _, name in ipairs{"limit", "remaining", "reset"} do
        local value = header("x-ratelimit-" .. name)
        if value then txn:set_var("txn." .. name, value) end
    end

    if verdict.status == 200 then
        for _, name in ipairs{"x-token-id", "x-token-scopes", "x-token-owner", "x-token-meta"} do
            if header(name) then txn.http:req_set_header(name, header(name)) end
        end
        txn:set_var("txn.token_id", header("x-token-id"))
    elseif header("x-token-reason") then
        local reply = txn:reply{status = verdict.status, body = verdict.body}
        for _, name in ipairs{"content-type", "www-authenticate", "retry-after"} do
            if header(name) then reply:add_header(name, header(name)) end
        end
        txn:done(reply)
    end
end, 2)
