-- The action "lua.tokend SOCKET QUERY", for haproxy.cfg. It answers a refused
-- request itself. An accepted one gets txn.token_id, txn.token_scopes and so on.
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
        -- The id comes last, since haproxy.cfg takes it for the acceptance.
        for _, name in ipairs{"scopes", "owner", "meta", "id"} do
            local value = header("x-token-" .. name)
            if value then txn:set_var("txn.token_" .. name, value) end
        end
    elseif header("x-token-reason") then
        local reply = txn:reply{status = verdict.status, body = verdict.body}
        for _, name in ipairs{"content-type", "www-authenticate", "retry-after"} do
            if header(name) then reply:add_header(name, header(name)) end
        end
        txn:done(reply)
    end
end, 2)
