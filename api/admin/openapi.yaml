openapi: 3.0.3
info:
  title: tokend management API
  version: "1"
  description: |
    Creates and manages tokens, over HTTP/1.1 on the socket of `tokend admin`.

    Every request carries the token of an issuer. An issuer reaches the entries
    whose id has its prefix, that hold no scope outside its list, and that are
    neither issuers nor locked. Any other id gets 404.

    A reply to an edit is sent once the edit is on disk. After a status from 400
    to 499 nothing has changed. After a 503, or no reply, the edit may have been made.

    No path is cleaned or redirected. An unknown path gets 404, and a method that
    a path does not take gets 405. Headers over 8 KiB may get 431, with a text body.
    A listener with too many connections answers 503, with `Retry-After`, whatever the request.
security: [{issuer: []}]

paths:
  /v1/tokens:
    post:
      operationId: createToken
      summary: Create a token
      requestBody:
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties:
                id:
                  description: It must start with the issuer's prefix. The default is the prefix and the new token's KEY.
                  type: string
                  nullable: true
                  minLength: 1
                  maxLength: 255
                scopes: {$ref: "#/components/schemas/Scopes"}
                expires: {$ref: "#/components/schemas/Expires"}
                comment: {$ref: "#/components/schemas/Comment"}
                meta: {$ref: "#/components/schemas/Meta"}
                rate: {$ref: "#/components/schemas/Rate"}
                cidrs: {$ref: "#/components/schemas/CIDRs"}
      responses:
        "201":
          description: Created. No other reply gives this `token`.
          headers:
            Cache-Control: {$ref: "#/components/headers/NoStore"}
            X-RateLimit-Limit: {$ref: "#/components/headers/Limit"}
            X-RateLimit-Remaining: {$ref: "#/components/headers/Remaining"}
            Location: {required: true, description: The token's path., schema: {type: string}}
          content: &issued
            application/json:
              schema: {allOf: [{$ref: "#/components/schemas/Token"}, {required: [token]}]}
        "202": {$ref: "#/components/responses/IssuedUnconfirmed"}
        "400": {$ref: "#/components/responses/Malformed"}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "408": {$ref: "#/components/responses/TooSlow"}
        "409":
          description: The id is taken.
          headers: &headers
            Cache-Control: {$ref: "#/components/headers/NoStore"}
            X-RateLimit-Limit: {$ref: "#/components/headers/Limit"}
            X-RateLimit-Remaining: {$ref: "#/components/headers/Remaining"}
          content: &problem
            application/json:
              schema: {$ref: "#/components/schemas/Problem"}
        "413": {$ref: "#/components/responses/TooLarge"}
        "429": {$ref: "#/components/responses/Wait"}
        "503": {$ref: "#/components/responses/UnavailableOrNotSynced"}
    get:
      operationId: listTokens
      summary: List the tokens within reach, in id order
      parameters:
        - {name: prefix, in: query, description: Only ids that start with this., schema: {type: string}}
        - {name: after, in: query, description: Only ids after this one., schema: {type: string}}
        - name: limit
          in: query
          description: A page of large entries may hold fewer, so follow `next`.
          schema: {type: integer, minimum: 1, maximum: 1000, default: 100}
      responses:
        "200":
          description: One page.
          headers: *headers
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Page"}
        "400": {$ref: "#/components/responses/Malformed"}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "429": {$ref: "#/components/responses/Wait"}
        "503": {$ref: "#/components/responses/Unavailable"}

  /v1/tokens/{id}:
    parameters: [{$ref: "#/components/parameters/ID"}]
    get:
      operationId: getToken
      summary: Describe a token
      responses:
        "200": {$ref: "#/components/responses/Token"}
        "400": {$ref: "#/components/responses/Malformed"}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NoSuchToken"}
        "429": {$ref: "#/components/responses/Wait"}
        "503": {$ref: "#/components/responses/Unavailable"}
    patch:
      operationId: updateToken
      summary: Set a token's fields
      requestBody:
        content:
          application/json:
            schema:
              description: A field that is left out stays, and `null` clears one.
              type: object
              additionalProperties: false
              properties:
                scopes: {$ref: "#/components/schemas/Scopes"}
                expires: {$ref: "#/components/schemas/Expires"}
                comment: {$ref: "#/components/schemas/Comment"}
                meta: {$ref: "#/components/schemas/Meta"}
                rate: {$ref: "#/components/schemas/Rate"}
                cidrs: {$ref: "#/components/schemas/CIDRs"}
                disabled: {type: boolean, nullable: true}
      responses:
        "200": {$ref: "#/components/responses/Token"}
        "202":
          description: &unconfirmed Stored in the fleet, but the hosts in `unconfirmed` may not have it yet.
          headers: *headers
          content:
            application/json:
              schema: {allOf: [{$ref: "#/components/schemas/Token"}, {required: [unconfirmed]}]}
        "400": {$ref: "#/components/responses/Malformed"}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NoSuchToken"}
        "408": {$ref: "#/components/responses/TooSlow"}
        "413": {$ref: "#/components/responses/TooLarge"}
        "429": {$ref: "#/components/responses/Wait"}
        "503": {$ref: "#/components/responses/UnavailableOrNotSynced"}
    delete:
      operationId: deleteToken
      summary: Remove a token
      responses:
        "204": {description: Removed., headers: *headers}
        "202":
          description: Gone from the fleet, but these hosts may still accept it. Repeat the request to wait again; it gets 404 once they have confirmed.
          headers: *headers
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Unconfirmed"}
        "400": {$ref: "#/components/responses/Malformed"}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NoSuchToken"}
        "429": {$ref: "#/components/responses/Wait"}
        "503": {$ref: "#/components/responses/Unavailable"}

  /v1/tokens/{id}/rotate:
    parameters: [{$ref: "#/components/parameters/ID"}]
    post:
      operationId: rotateToken
      summary: Give a token a new secret
      requestBody:
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties:
                grace:
                  description: How long the old secret stays valid. Without it, every earlier secret ends now.
                  type: string
                  nullable: true
                  example: 1h
      responses:
        "200":
          description: Rotated. No other reply gives this `token`.
          headers: *headers
          content: *issued
        "202": {$ref: "#/components/responses/IssuedUnconfirmed"}
        "400": {$ref: "#/components/responses/Malformed"}
        "401": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Forbidden"}
        "404": {$ref: "#/components/responses/NoSuchToken"}
        "408": {$ref: "#/components/responses/TooSlow"}
        "409":
          description: The token has four earlier secrets, so one more cannot be kept.
          headers: *headers
          content: *problem
        "413": {$ref: "#/components/responses/TooLarge"}
        "429": {$ref: "#/components/responses/Wait"}
        "503": {$ref: "#/components/responses/UnavailableOrNotSynced"}

components:
  securitySchemes:
    issuer: {type: http, scheme: bearer, description: The token of an issuer.}

  parameters:
    ID:
      name: id
      in: path
      required: true
      description: Percent-encoded, slashes included.
      schema: {type: string}

  headers:
    NoStore: {required: true, schema: {type: string, enum: [no-store]}}
    Limit: {description: "The size of the issuer's own bucket, if it has a rate.", schema: {type: integer}}
    Remaining: {description: What is left in that bucket., schema: {type: integer}}

  responses:
    Token:
      description: The token.
      headers: *headers
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Token"}
    IssuedUnconfirmed:
      description: *unconfirmed
      headers: *headers
      content:
        application/json:
          schema: {allOf: [{$ref: "#/components/schemas/Token"}, {required: [token, unconfirmed]}]}
    Malformed:
      description: A malformed body or query, an unknown field or parameter, or an entry over 4 KiB. The error names the field.
      headers: *headers
      content: *problem
    Refused:
      description: The issuer's token is missing, wrong, expired or disabled, or was revoked while the request waited.
      headers:
        <<: *headers
        WWW-Authenticate: {required: true, schema: {type: string}}
      content: *problem
    Forbidden:
      description: The token is no issuer, comes from outside its `cidrs`, may not give that prefix or scope, or has reached its `max`.
      headers: *headers
      content: *problem
    NoSuchToken:
      description: No token within reach has that id. The error is `no such token`.
      headers: *headers
      content: *problem
    TooSlow:
      description: The request took more than 10 seconds to arrive.
      headers: *headers
      content: *problem
    TooLarge:
      description: The body is over 64 KiB.
      headers: *headers
      content: *problem
    Wait:
      description: The issuer's rate is spent, or too many secrets wait to be hashed.
      headers:
        <<: *headers
        Retry-After: {required: true, description: Seconds., schema: {type: integer, minimum: 1}}
      content: *problem
    Unavailable:
      description: The store cannot be read or written. The server's log has the cause.
      headers: *headers
      content: *problem
    UnavailableOrNotSynced:
      description: |
        The store cannot be read or written. Or the edit was made, but a crash could
        undo it; the reply then describes the token too, with any new secret.
      headers: *headers
      content:
        application/json:
          schema:
            anyOf:
              - {$ref: "#/components/schemas/Problem"}
              - {allOf: [{$ref: "#/components/schemas/Token"}, {required: [error]}]}

  schemas:
    Scopes: {type: array, nullable: true, items: {type: string, pattern: "^[A-Za-z0-9._:-]{1,128}$"}}
    Expires:
      description: An RFC 3339 time, a date, a duration from now, or `never`.
      type: string
      nullable: true
      example: 90d
    Comment: {type: string, nullable: true}
    Meta: {description: Kept and never acted on. It is replaced whole., type: object, nullable: true}
    Rate:
      description: N/s, N/m, N/h or N/d. `none` and the empty string stand for no limit.
      type: string
      nullable: true
      example: 100/m
    CIDRs:
      description: The addresses that may use the token. None means all.
      type: array
      nullable: true
      items: {type: string, example: 192.0.2.0/24}
    Time: {type: string, format: date-time, nullable: true}
    Hosts: {type: array, minItems: 1, items: {type: string}}
    Token:
      description: The object of `tokend show --json`. The counts and times of use are this host's, and up to a minute old.
      type: object
      required: [id, state, fault, disabled, scopes, scheme, key, comment, created, expires, rate, cidrs, issues,
        uses, last_used, tracked_since, tracked_until, previous, meta]
      properties:
        id: {type: string}
        state: {type: string, enum: [active, disabled, expired]}
        fault: {type: string, description: "Always empty, since a locked entry is out of reach."}
        disabled: {type: boolean}
        scopes: {type: array, items: {type: string}}
        scheme: {type: string, example: sha256}
        key: {type: string, description: The public part of a generated token. Empty for any other secret.}
        comment: {type: string}
        created: {$ref: "#/components/schemas/Time"}
        expires: {$ref: "#/components/schemas/Time"}
        rate: {type: string, description: Empty for no limit.}
        cidrs: {type: array, items: {type: string}}
        issues: {type: object, nullable: true, description: "Always null, since an issuer is out of reach."}
        uses: {type: integer, nullable: true, description: Requests accepted since `tracked_since`.}
        last_used: {$ref: "#/components/schemas/Time"}
        tracked_since: {$ref: "#/components/schemas/Time"}
        tracked_until: {$ref: "#/components/schemas/Time"}
        previous: {type: array, items: {$ref: "#/components/schemas/PreviousSecret"}}
        meta: {$ref: "#/components/schemas/Meta"}
        token: {type: string, description: "The new secret, from a create or a rotation."}
        unconfirmed: {$ref: "#/components/schemas/Hosts"}
        error: {type: string, description: Only in a 503.}
    PreviousSecret:
      description: An earlier secret that is still valid.
      type: object
      required: [scheme, key, until, last_used]
      properties:
        scheme: {type: string}
        key: {type: string}
        until: {$ref: "#/components/schemas/Time"}
        last_used: {$ref: "#/components/schemas/Time"}
    Page:
      type: object
      required: [tokens, next]
      properties:
        tokens: {type: array, items: {$ref: "#/components/schemas/Token"}}
        next: {type: string, description: The `after` of the next page. Empty on the last.}
    Unconfirmed:
      type: object
      required: [unconfirmed]
      properties:
        unconfirmed: {$ref: "#/components/schemas/Hosts"}
    Problem:
      type: object
      required: [error]
      properties:
        error: {type: string}
